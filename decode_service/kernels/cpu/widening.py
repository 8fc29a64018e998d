"""Multiplies in float32 by weights that stay in bfloat16, and are widened as they are read.

Widening is a shift, and exact. The result is that of float32 weights, for half of the memory and half of its traffic,
which is what bounds a step of few rows. Each output is summed in one fixed order, whatever else is in the batch.

Weights are packed in panels of `PANEL` outputs. For each input, a panel has one vector of 32-bit words, which hold the
first half of its outputs in their low bits and the second half in their high bits.
"""

from typing import Any

import numpy as np
import torch
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from decode_service.kernels.cpu.simd import (
    FLOATS,
    LANES,
    TILE_ROWS,
    WORDS,
    emit_address,
    emit_fma,
    emit_prefetch,
    emit_splat,
)
from decode_service.kernels.cpu.tasks import claim_task, row_blocks, split_tasks
from guiderail_shared.jit import Floats, Ints, kernel

PANEL = 2 * LANES
_BLOCK_ROWS = 96  # As many rows as stay in the level 2 cache while the panels pass by.


def pack(weights: torch.Tensor) -> Ints:
    """Lay bfloat16 weights out as `[group, panel, input, lane]`, with their outputs padded to whole panels."""
    padded = torch.nn.functional.pad(weights, (0, 0, 0, -weights.shape[1] % PANEL))
    panels = padded.unflatten(1, (-1, 2, LANES)).permute(0, 1, 4, 3, 2).contiguous()
    return np.asarray(panels.view(torch.int32).squeeze(-1).numpy())


@kernel(parallel=True)
def multiply(x: Floats, ends: Ints, panels: Ints, out: Floats, threads: int) -> None:
    """Compute `out = x @ weight.T` for each group of rows, where `out` has a column for every output of every panel."""
    blocks, count = row_blocks(ends, _BLOCK_ROWS), panels.shape[1]
    runs = split_tasks(len(blocks) * count, threads)
    for thread in prange(threads):
        task = claim_task(runs, thread)
        while task >= 0:
            block, panel = divmod(task, count)
            first, rows, group = blocks[block, 0], blocks[block, 1], blocks[block, 2]
            tiles = -(-rows // TILE_ROWS)
            for tile in range(tiles):  # Even tiles, since one of few rows would wait for its sums.
                row = rows * tile // tiles
                _tile(x, panels, out, first + row, rows * (tile + 1) // tiles - row, group * count + panel, panel)
            task = claim_task(runs, thread)


@intrinsic
def _tile(_: Any, x: Any, panels: Any, out: Any, row: Any, rows: Any, panel: Any, place: Any) -> Any:
    """Multiply up to `TILE_ROWS` rows by a panel, which has that place in its group. Each count of rows has a loop."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        x_array, panel_array, out_array, first, count, index, column = arguments
        inputs = builder.extract_value(context.make_array(x)(context, builder, x_array).shape, 1)
        outputs = builder.extract_value(context.make_array(out)(context, builder, out_array).shape, 1)
        source = emit_address(context, builder, x, x_array, builder.mul(first, inputs))
        weights = emit_address(
            context, builder, panels, panel_array, builder.mul(builder.mul(index, inputs), index.type(LANES))
        )
        corner = builder.add(builder.mul(first, outputs), builder.mul(column, column.type(PANEL)))
        target = emit_address(context, builder, out, out_array, corner)
        for height in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", count, count.type(height))):
                sums = _emit_sums(builder, height, source, builder.bitcast(weights, WORDS.as_pointer()), inputs)
                for offset, pair in enumerate(sums):
                    line = builder.gep(target, [builder.mul(outputs, outputs.type(offset))])
                    for half, value in enumerate(pair):
                        address = builder.gep(builder.bitcast(line, FLOATS.as_pointer()), [outputs.type(half)])
                        builder.store(builder.load(value), address, align=4)

    return types.void(x, panels, out, types.intp, types.intp, types.intp, types.intp), generate


def _emit_sums(builder: Any, height: int, source: Any, weights: Any, inputs: Any) -> list[list[Any]]:
    sums = [[cgutils.alloca_once_value(builder, FLOATS([0.0] * LANES)) for _ in range(2)] for _ in range(height)]
    lines = [builder.gep(source, [builder.mul(inputs, inputs.type(offset))]) for offset in range(height)]
    with cgutils.for_range(builder, inputs) as loop:
        words = builder.load(builder.gep(weights, [loop.index]), align=4)
        emit_prefetch(builder, builder.gep(weights, [builder.add(loop.index, inputs)]))  # The next panel.
        halves = builder.shl(words, WORDS([16] * LANES)), builder.and_(words, WORDS([-0x10000] * LANES))
        for line, pair in zip(lines, sums, strict=True):
            value = emit_splat(builder, builder.load(builder.gep(line, [loop.index])))
            for half, running in zip(halves, pair, strict=True):
                builder.store(emit_fma(builder, value, builder.bitcast(half, FLOATS), builder.load(running)), running)
    return sums
