"""Holds the keys and values of every slot, and computes attention over them.

Each layer stores the keys and values of all rows before any row attends. A row may therefore read slots that another
request fills in the same pass, which is how requests that arrive together share a cold prefix.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from decode_service.batch import ForwardBatch
from decode_service.kernels.interface import NO_SINK, Kernels, RowContexts, Scoring
from decode_service.layers.state_pool import StatePool
from guiderail_shared.jit import Ints


class Heads(NamedTuple):
    """How many heads of queries and of keys a rank has in one layer, and their size."""

    queries: int
    keys: int
    size: int


class KVLayer:
    """One layer's keys and values, each `[kv head, slot, width]`."""

    def __init__(self, kernels: Kernels, heads: Heads, window: int | None, shapes: list[Heads]) -> None:
        self.heads, self.width = heads, kernels.width(heads.size)
        self._kernels, self._window, self._shapes = kernels, window, shapes
        self._no_sinks = torch.full([heads.queries], NO_SINK, device=kernels.device)
        self.allocate(0)

    def allocate(self, slots: int) -> None:
        shape, kernels = (self.heads.keys, slots, self.width), self._kernels
        self.keys, self.values = (torch.empty(shape, dtype=kernels.pool_dtype, device=kernels.device) for _ in range(2))

    def attend(
        self, queries: Tensor, metadata: Sequence[Tensor], scale: float, cap: float = 0, sinks: Tensor | None = None
    ) -> Tensor:
        """Compute attention, from queries `[row, head, width]` to outputs `[row, head, size]`."""
        own = [*metadata[:1], *metadata[1 + self._shapes.index(self.heads) :: len(self._shapes)]]
        window, sinks = self._window or self.keys.shape[1], self._no_sinks if sinks is None else sinks
        out = self._kernels.attend(
            queries, self.keys, self.values, own, Scoring(float(scale), float(cap), window, sinks)
        )
        return out if self.width == self.heads.size else out[:, :, : self.heads.size].contiguous()


class KVPool:
    """The KV cache's tensors, paged by single tokens, and beside them the `states` of any recurrent layers.

    Layers add themselves as they are loaded. It has no slots until they are allocated.
    """

    def __init__(self, kernels: Kernels, *, shares_attention: bool = True) -> None:
        self.kernels, self.states = kernels, StatePool(kernels)
        self.layers: list[KVLayer] = []
        self._shapes: list[Heads] = []  # The distinct ones.
        self._shares_attention = shares_attention

    @property
    def bytes_per_slot(self) -> int:
        return 2 * sum(layer.heads.keys * layer.width for layer in self.layers) * self.kernels.pool_dtype.itemsize

    def add_layer(self, heads: Heads, window: int | None = None) -> KVLayer:
        self._shapes += [heads] * (heads not in self._shapes)
        self.layers.append(KVLayer(self.kernels, heads, window, self._shapes))
        return self.layers[-1]

    def allocate(self, slots: int) -> None:
        """Make room for so many tokens. Left unwritten, a pool on the host takes memory only as it fills."""
        for count in (0, slots):  # What they had is freed first.
            for layer in self.layers:
                layer.allocate(count)

    def attention_metadata(self, batch: ForwardBatch) -> list[Ints]:
        """Work out which slots each row of a batch reads, once for all layers of each shape.

        The page table comes first. The shapes' other arrays follow in turns.
        """
        contexts, kernels = RowContexts(batch.context, batch.starts, batch.positions), self.kernels
        by_shape = (
            kernels.attention_metadata(contexts, queries, keys, kernels.width(size), self._shares_attention)[1:]
            for queries, keys, size in self._shapes
        )
        return [batch.context, *(array for turn in zip(*by_shape, strict=True) for array in turn)]
