"""Holds the keys and values of every slot, and computes attention over them.

Each layer stores the keys and values of all rows before any row attends. A row may therefore read slots that another
request fills in the same pass, which is how requests that arrive together share a cold prefix.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from decode_service.batch import ForwardBatch
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.kernels.interface import NO_SINK, Kernels, RowContexts, Scoring
from guiderail_shared.jit import Ints


class KVPool:
    """The KV cache's tensors, paged by single tokens. It has no slots until they are allocated."""

    def __init__(self, sizes: ModelDimensions, kernels: Kernels, *, shares_attention: bool = True) -> None:
        self.sizes, self.kernels, self.width = sizes, kernels, kernels.width(sizes.head)
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []
        self._shares_attention = shares_attention
        self._no_sinks = torch.full([sizes.heads], NO_SINK, device=kernels.device)

    @property
    def bytes_per_slot(self) -> int:
        return 2 * self.sizes.layers * self.sizes.kv_heads * self.width * self.kernels.pool_dtype.itemsize

    def allocate(self, slots: int) -> None:
        """Make room for so many tokens. Left unwritten, a pool on the host takes memory only as it fills."""
        shape, kernels = (self.sizes.kv_heads, slots, self.width), self.kernels
        for layers in (self.keys, self.values):
            layers.clear()
            layers += (torch.empty(shape, dtype=kernels.pool_dtype, device=kernels.device) for _ in self.sizes.windows)

    def attention_metadata(self, batch: ForwardBatch) -> list[Ints]:
        """Work out, once for all layers, which slots each row of a batch reads."""
        contexts = RowContexts(batch.context, batch.starts, batch.positions)
        return self.kernels.attention_metadata(
            contexts, self.sizes.heads, self.sizes.kv_heads, self.width, self._shares_attention
        )

    def attend(
        self,
        layer: int,
        queries: Tensor,
        metadata: Sequence[Tensor],
        scale: float,
        cap: float = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Compute one layer's attention, from queries `[row, head, width]` to outputs `[row, head, size]`."""
        keys, values = self.keys[layer], self.values[layer]
        window, sinks = self.sizes.windows[layer] or keys.shape[1], self._no_sinks if sinks is None else sinks
        out = self.kernels.attend(queries, keys, values, metadata, Scoring(float(scale), float(cap), window, sinks))
        return out if self.width == self.sizes.head else out[:, :, : self.sizes.head].contiguous()
