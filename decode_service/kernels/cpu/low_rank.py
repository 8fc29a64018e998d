"""Adds LoRA terms on a CPU, where each row pays only for its own adapter and for that one's rank.

A sequence's rows are adjacent, so a tile is a few rows with the same slot. It is multiplied by that slot's A, and the
result by its B, both in `microkernel`'s panels and in float32.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn import functional

from decode_service.kernels.cpu.microkernel import microkernel
from decode_service.kernels.cpu.simd import LANES, TILE_ROWS, emit_fma
from guiderail_shared.jit import Floats, Ints, Longs, kernel

_PANEL = 2 * LANES

_shrink = microkernel(TILE_ROWS, 1, emit_step=emit_fma)
_expand = microkernel(TILE_ROWS, 2, accumulates=True, emit_step=emit_fma)


class TiledLowRank:
    """Implements `LowRank`. A slot takes memory only once it is used."""

    def __init__(self, slots: int, rank: int, inputs: int, widths: Sequence[int]) -> None:
        panels = [-(-width // _PANEL) for width in widths]
        self._bounds = np.cumsum([(0, 0), *zip(widths, panels, strict=True)], 0)  # Each part's first output and panel.
        self._a = np.zeros((slots, len(widths), -(-rank // LANES), inputs, LANES), np.float32)
        self._b = np.zeros((slots, sum(panels), rank, _PANEL), np.float32)
        self._ranks = np.zeros((slots, len(widths)), np.int64)
        # The kernel is compiled now, or the first request for an adapter would hold up all others.
        self.add(torch.zeros(1, inputs), torch.zeros(1, sum(widths)), torch.zeros(1, dtype=torch.int32))

    def store(self, slot: int, part: int, a: Tensor, b: Tensor) -> None:
        self._ranks[slot - 1, part] = rank = len(a)
        if rank:
            a_panels, (first, end) = _by_panel(a, LANES), self._bounds[part : part + 2, 1]
            self._a[slot - 1, part, : len(a_panels)], self._b[slot - 1, first:end, :rank] = (
                a_panels,
                _by_panel(b, _PANEL),
            )

    def add(self, x: Tensor, out: Tensor, slots: Tensor) -> None:
        _add(x.numpy(), out.numpy(), slots.numpy(), self._a, self._b, self._ranks, self._bounds)


def _by_panel(weight: Tensor, width: int) -> Floats:
    """Lay a weight out as `[panel, input, output]`."""
    padded = functional.pad(weight.float(), (0, 0, 0, -len(weight) % width))
    return torch.unflatten(padded, 0, (-1, width)).mT.numpy()


@kernel(parallel=True)
def _add(x: Floats, out: Floats, slots: Ints, a: Floats, b: Floats, ranks: Longs, bounds: Longs) -> None:
    tiles = _tiles(slots)
    for tile in prange(len(tiles)):
        first, slot = tiles[tile, 0], slots[tiles[tile, 0]] - 1
        _add_tile(x, out, first, tiles[tile, 1], a[slot], b[slot], ranks[slot], bounds)


@kernel()
def _tiles(slots: Ints) -> Longs:
    """Cut the rows that have an adapter into tiles. Each is its first row and its count of rows."""
    tiles, count = np.empty((len(slots), 2), np.int64), 0
    for row, slot in enumerate(slots):
        if slot and row and slot == slots[row - 1] and tiles[count - 1, 1] < TILE_ROWS:
            tiles[count - 1, 1] += 1
        elif slot:
            tiles[count, 0], tiles[count, 1], count = row, 1, count + 1
    return tiles[:count]


@kernel()
def _add_tile(x: Floats, out: Floats, first: int, rows: int, a: Floats, b: Floats, ranks: Longs, bounds: Longs) -> None:
    inputs, outputs, stride = x.shape[1], out.shape[1], a.shape[1] * LANES
    shrunk, edge = np.empty(TILE_ROWS * stride, np.float32), np.empty((TILE_ROWS, _PANEL), np.float32)
    for part, rank in enumerate(ranks):
        for start in range(0, rank, LANES):
            _shrink(rows, inputs, x, first * inputs, inputs, a, (part * stride + start) * inputs, shrunk, start, stride)
        end, at = bounds[part + 1, 0], bounds[part, 1] * b.shape[1] * _PANEL
        for start in range(bounds[part, 0], end if rank else 0, _PANEL):
            if start + _PANEL <= end:
                _expand(rows, rank, shrunk, 0, stride, b, at, out, first * outputs + start, outputs)
            else:  # A whole panel would reach into the next part, or into another thread's row.
                edge[:] = 0
                _expand(rows, rank, shrunk, 0, stride, b, at, edge, 0, _PANEL)
                for row in range(rows):
                    for column in range(end - start):
                        out[first + row, start + column] += edge[row, column]
            at += b.shape[1] * _PANEL
