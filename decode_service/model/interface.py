"""What is asked of a model, whichever code computes it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from decode_service.model.batch import Rows
from decode_service.model.pool import Pool
from shared.jit import Ints


class Inputs(NamedTuple):
    """A batch on the model's device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    reads: Sequence[Tensor]  # As the kernels have planned them.


class Model(Protocol):
    pool: Pool

    def body(self, inputs: Inputs, wanted: Tensor | None) -> Tensor:
        """Store every row's keys and values. Returns what `head` needs of the wanted rows, or of all."""

    def head(self, hidden: Tensor) -> Tensor:
        """Logits in float32, for the tokens that the vocabulary has."""

    def head_rows(self, hidden: Tensor, narrow: Mapping[int, Ints]) -> Rows:
        """The same on the host, where a `narrow` row needs only the logits of the given tokens."""
