"""Multiplies rows by a weight matrix with bfloat16 dot products. The rows are rounded, and the sums are in float32.

Weights are packed in panels of `PANEL` outputs, as `microkernel` reads them. No row's result depends on its batch.
"""

import numpy as np
import torch
from numba import prange

from decode_service.kernels.cpu.bfloat16 import narrow
from decode_service.kernels.cpu.microkernel import microkernel
from decode_service.kernels.cpu.simd import LANES, TILE_ROWS, aligned, load, silu_times, store
from decode_service.kernels.cpu.tasks import claim_task, row_blocks, split_tasks
from guiderail_shared.jit import Floats, Ints, Longs, int64, kernel

PANEL = 2 * LANES
_BLOCK_ROWS = 96  # As many rows as stay in the level 2 cache while the panels pass by.

_product = microkernel(TILE_ROWS, 2, ahead=1)


def pack(weights: torch.Tensor) -> Ints:
    """Lay weights out in bfloat16 as `[group, panel, pair, output]`, padded to whole panels and pairs."""
    padded = torch.nn.functional.pad(weights.bfloat16(), (0, weights.shape[2] % 2, 0, -weights.shape[1] % PANEL))
    return np.asarray(padded.view(torch.int32).unflatten(1, (-1, PANEL)).mT.contiguous().numpy())


def pack_gated(gate_up: torch.Tensor) -> Ints:
    """Lay out a gate's weight and then an up's, so that each panel has a vector of gates and one of their ups."""
    padded = torch.nn.functional.pad(gate_up.unflatten(0, (2, -1)), (0, 0, 0, -(len(gate_up) // 2) % LANES))
    return pack(padded.unflatten(1, (-1, LANES)).transpose(0, 1).flatten(0, 2)[None])


@kernel(parallel=True)
def multiply(x: Floats, ends: Ints, panels: Ints, out: Floats, threads: int) -> None:
    """Compute `out = x @ weight.T` for each group of rows, where `out` has a column for every output of every panel.

    If it has half as many, the panels are those of `pack_gated`, and it gets `silu(gate) * up`.
    """
    blocks = row_blocks(ends, _BLOCK_ROWS)
    runs = split_tasks(len(blocks) * panels.shape[1], threads)
    for thread in prange(threads):
        _run_tasks(x, blocks, panels, out, runs, int64(thread))


@kernel()
def _run_tasks(x: Floats, blocks: Longs, panels: Ints, out: Floats, runs: Longs, thread: int) -> None:
    """Multiply blocks of rows by panels. Each thread rounds its own copy of a block, so that none waits for another."""
    stride = (
        panels.shape[2] // LANES + 1 | 1
    ) * LANES  # An odd count of vectors spreads the rows over the cache's sets.
    rounded, held = aligned(min(len(x), _BLOCK_ROWS) * stride).view(np.int32), -1
    gate_up = aligned(TILE_ROWS * PANEL).reshape(TILE_ROWS, PANEL)
    task = claim_task(runs, thread)
    while task >= 0:
        block, panel = divmod(task, panels.shape[1])
        first, count, group = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        if block != held:
            _round_rows(x[first : first + count], rounded, stride)
            held = block
        _multiply_block(rounded, stride, count, panels[group], panel, gate_up, out, first)
        task = claim_task(runs, thread)


@kernel(_nrt=False)
def _multiply_block(
    rounded: Ints, stride: int, count: int, panels: Ints, panel: int, gate_up: Floats, out: Floats, first: int
) -> None:
    """Multiply so many rounded rows by one panel, into the rows of `out` from `first` on."""
    pairs, outputs, tiles = panels.shape[1], out.shape[1], -(-count // TILE_ROWS)
    is_gated = outputs < len(panels) * PANEL
    for tile in range(tiles):  # Even tiles, since one of few rows would wait for its sums.
        row = count * tile // tiles
        rows, line = count * (tile + 1) // tiles - row, (first + row) * outputs
        target, corner, step = (gate_up, 0, PANEL) if is_gated else (out, line + panel * PANEL, outputs)
        _product(rows, pairs, rounded, row * stride, stride, panels, panel * pairs * PANEL, target, corner, step)
        for done in range(rows if is_gated else 0):
            gated = silu_times(load(gate_up, done * PANEL), load(gate_up, done * PANEL + LANES))
            store(out, line + done * outputs + panel * LANES, gated)


@kernel()
def _round_rows(x: Floats, rounded: Ints, stride: int) -> None:
    """Write each row to `rounded` as pairs, with zeros to the end of its last vector."""
    inputs = x.shape[1]
    whole, rest = inputs - inputs % (2 * LANES), np.zeros(2 * LANES, np.float32)
    for row in range(len(x)):
        for index in range(0, whole, 2 * LANES):
            at = row * inputs + index
            store(rounded, row * stride + index // 2, narrow(load(x, at), load(x, at + LANES)))
        for index in range(whole, inputs):
            rest[index - whole] = x[row, index]
        store(rounded, row * stride + whole // 2, narrow(load(rest, 0), load(rest, LANES)))
