"""What is asked of a model, whichever code computes it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from decode_service.batch import HostLogits
from decode_service.layers.kv_pool import KVPool
from guiderail_shared.jit import Ints


class ModelInputs(NamedTuple):
    """A batch on the model's device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    attention_metadata: Sequence[Tensor]  # Which slots each row reads, in the form that the kernels want.


class CausalLM(Protocol):
    pool: KVPool

    def body(self, inputs: ModelInputs, wanted: Tensor | None) -> Tensor:
        """Store every row's keys and values. Returns what `head` needs of the wanted rows, or of all."""

    def head(self, hidden: Tensor) -> Tensor:
        """Logits in float32, for the tokens that the vocabulary has."""

    def head_rows(self, hidden: Tensor, narrow: Mapping[int, Ints]) -> HostLogits:
        """The same on the host, where a `narrow` row needs only the logits of the given tokens."""
