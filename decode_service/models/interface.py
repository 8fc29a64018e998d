"""What is asked of a model, whichever code computes it."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from decode_service.batch import HostLogits
from decode_service.layers.inputs import ModelInputs
from decode_service.layers.kv_pool import KVPool
from decode_service.layers.parallel import AllReduce
from guiderail_shared.jit import Ints


class CausalLM(Protocol):
    """A decoder-only model over a paged KV pool."""

    pool: KVPool

    def forward(self, inputs: ModelInputs, wanted: Tensor | None) -> Tensor:
        """Store every row's keys and values. Returns what `compute_logits` needs of the wanted rows, or of all."""

    def all_reduces(self, rows: int, wanted: int) -> list[AllReduce]:
        """List in order the sums over the ranks that `forward` makes, for so many rows and wanted rows."""

    def compute_logits(self, hidden: Tensor) -> Tensor:
        """Compute the logits of the vocabulary's tokens, in 16 or 32 bits. The rows may have gaps between them."""

    def host_logits(self, hidden: Tensor, narrow: Mapping[int, Ints]) -> HostLogits:
        """Compute logits on the host, where a `narrow` row needs only those of the given tokens."""
