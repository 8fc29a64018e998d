"""The keys and values of every slot, and attention over them.

Each layer stores the keys and values of all rows before any row attends. A row may therefore read slots that another
request fills in the same pass, which is how requests that arrive together share a cold prefix.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decode_service.kernels import attention, shared_prefix
from decode_service.model.batch import Batch
from decode_service.model.sizes import Sizes
from shared.jit import Floats, Ints


class Reads(NamedTuple):
    """What the rows of one pass read, in any layer."""

    batch: Batch
    tiles: Ints


class LayerPool:
    def __init__(self, sizes: Sizes, slots: int, window: int | None) -> None:
        # Left unwritten, the pool takes memory only as it fills.
        self.keys, self.values = torch.empty(2, sizes.kv_heads, slots, sizes.width).numpy()
        self._head, self._window = sizes.head, window or slots
        self._no_sinks = np.full(sizes.heads, attention.NO_SINK, np.float32)

    def attend(
        self, queries: Floats, reads: Reads, scale: float, cap: float = 0, sinks: Floats | None = None
    ) -> Tensor:
        """From `[row, head, width]` to `[row, head, size]`."""
        out, batch = torch.empty(queries.shape), reads.batch
        where = batch.context, batch.starts, batch.positions, reads.tiles
        how = self._no_sinks if sinks is None else sinks, float(scale), float(cap), self._window
        attention.attend(queries, self.keys, self.values, *where, *how, torch.get_num_threads(), out.numpy())
        return out[:, :, : self._head]


class Pool:
    def __init__(self, sizes: Sizes, slots: int, *, shares_attention: bool = True) -> None:
        self.sizes = sizes
        self.layers = [LayerPool(sizes, slots, window) for window in sizes.windows]
        self._shares_attention = shares_attention

    def reads(self, batch: Batch) -> Reads:
        group = self.sizes.heads // self.sizes.kv_heads
        return Reads(
            batch, shared_prefix.tiles(batch.context, batch.starts, batch.positions, group, self._shares_attention)
        )
