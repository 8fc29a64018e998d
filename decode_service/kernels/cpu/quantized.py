"""Multiplies rows by weights that stay quantized, and are unpacked a chunk at a time.

A *chunk* is a run of inputs within one group. Integer and FP4 codes are unpacked to 16-bit integers, and each chunk of
a row is rounded to those too, under a scale of its own. Their dot products are exact, and take half the time of
float32's. FP8 has too wide a range for that, and is multiplied in float32. No row's result depends on its batch.

Integers are unpacked in the product's own loop, so that reading memory overlaps the arithmetic. Codes that take more
work, or that many rows share, are unpacked into the level 1 cache first.

Weights are packed in panels of `PANEL` outputs. Each word's low half belongs to an even input and its high half to the
odd one after it. A half has the code of an output in the panel's first vector, and then of one in its second. With four
bits, it then has the same for the next two inputs.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from torch.nn import functional

from decode_service.kernels.cpu import codes
from decode_service.kernels.cpu.codes import e4m3, field, scale_of, to_floats, twice_e2m1, zero_of
from decode_service.kernels.cpu.microkernel import microkernel
from decode_service.kernels.cpu.simd import (
    LANES,
    TILE_ROWS,
    aligned,
    broadcast,
    emit_fma,
    fma,
    greatest,
    load,
    maximum,
    prefetch,
    splat,
    store,
)
from decode_service.kernels.cpu.tasks import claim_task, row_blocks, split_tasks
from decode_service.quantization.weight import Code, QuantizedWeight
from guiderail_shared.jit import Floats, Ints, Longs, inline_kernel, int64, kernel

PANEL = 2 * LANES
_BLOCK_ROWS = 96
_MOST_CHUNK = 256  # So many products of a 16-bit and an 8-bit integer cannot overflow 32 bits.
_MOST_HALF = 32_767
_AHEAD = 1_024  # How many words ahead of their use codes are fetched.
_UINT8, _UINT4, _E4M3, _E2M1 = map(int, Code)

_integer_kernel = partial(microkernel, TILE_ROWS, 2, emit_step=codes.emit_integer_dot)
_byte_product = _integer_kernel(emit_unpack=partial(codes.emit_fields, bits=8), ahead=2)
_nibble_product = _integer_kernel(emit_unpack=partial(codes.emit_fields, bits=4), ahead=4, steps=2)
_integer_product = _integer_kernel()
_float_product = microkernel(TILE_ROWS, 2, emit_step=emit_fma)


class Panels(NamedTuple):
    """A stack of packed weights."""

    code: int
    words: Ints  # [group of rows, panel, chunk, word]
    scales: Ints  # [group of rows, panel, chunk, output], each with its zero point.
    starts: Longs  # The first input of each chunk, and the end of the last.
    chunk: int  # The size to which each is padded.


def pack(weight: QuantizedWeight) -> Panels:
    """Lay out a weight, or a stack of them. Each of its groups is cut into even chunks."""
    (outputs, inputs), group = weight.shape[-2:], min(weight.group, weight.shape[-1])
    chunk = -(-group // -(-group // _MOST_CHUNK))
    chunk += -chunk % LANES
    firsts = torch.tensor(
        [at for start in range(0, inputs, group) for at in range(start, min(start + group, inputs), chunk)]
    )

    def by_panel(table: torch.Tensor) -> torch.Tensor:
        stack = table.reshape(-1, outputs, table.shape[-1])
        return torch.unflatten(functional.pad(stack, (0, 0, 0, -outputs % PANEL)), 1, (-1, 2, LANES))

    padded = weight.codes  # What pads a chunk is multiplied by zeros.
    if len(firsts) * chunk != inputs:
        padded = padded[..., (firsts[:, None] + torch.arange(chunk)).flatten().clamp(max=inputs - 1)]
    panels = by_panel(padded)
    if weight.code.bits == 4:  # Both outputs go into one byte, and the next two inputs take the second one's place.
        panels = (panels[:, :, 0] | panels[:, :, 1] << 4).unflatten(3, (-1, 2, 2)).permute(0, 1, 3, 2, 5, 4)
    else:
        panels = panels.unflatten(4, (-1, 2)).permute(0, 1, 4, 3, 5, 2)
    words = panels.contiguous().view(*panels.shape[:2], len(firsts), -1).view(torch.int32)
    scales = weight.scales / 2 if weight.code is Code.E2M1 else weight.scales
    marked = (scales.contiguous().view(torch.int32) + 0x80) & -0x100 | weight.zeros
    by_chunk = by_panel(marked[..., firsts // group]).flatten(2, 3).mT.contiguous()
    return Panels(int(weight.code), words.numpy(), by_chunk.numpy(), np.append(firsts.numpy(), inputs), chunk)


@kernel(parallel=True)
def multiply(
    x: Floats, ends: Ints, code: int, words: Ints, scales: Ints, starts: Longs, chunk: int, out: Floats, threads: int
) -> None:
    """Compute `out = x @ weight.T` for each group of rows, from the fields of `Panels`."""
    rows = np.empty((len(starts) - 1, len(x), chunk if code == _E4M3 else chunk // 2), np.int32)
    row_scales = np.empty((len(starts) - 1, len(x), 2), np.float32)
    for index in prange(len(starts) - 1):
        _prepare_chunk(x, starts[index], starts[index + 1], code == _E4M3, rows[index], row_scales[index])
    blocks = row_blocks(ends, _BLOCK_ROWS)
    runs = split_tasks(len(blocks) * words.shape[1], threads)
    for thread in prange(threads):
        _run_tasks(rows, row_scales, blocks, code, words, scales, out, runs, int64(thread))


@kernel(fastmath={"nsz", "arcp"})
def _prepare_chunk(x: Floats, start: int, end: int, stays_float: bool, rows: Ints, scales: Floats) -> None:
    """Copy one chunk of every row to `rows`, padded with zeros, and rounded to 16 bits unless it `stays_float`.

    `scales` gets each row's scale, and the sum of its integers, which a zero point multiplies.
    """
    floats, halves = rows.view(np.float32), rows.view(np.int16)
    padded = np.zeros(floats.shape[1] if stays_float else halves.shape[1], np.float32)
    for row in range(len(x)):
        own = x[row, start:end]
        for index in range(len(own)):
            padded[index] = own[index]
        if stays_float:
            scales[row, 0], scales[row, 1] = 1, 0
            for index in range(len(padded)):
                floats[row, index] = padded[index]
            continue
        peaks = splat(1e-30)
        for index in range(0, len(padded), LANES):
            peaks = maximum(peaks, maximum(load(padded, index), splat(0) - load(padded, index)))
        scales[row, 0] = greatest(peaks) / _MOST_HALF
        factor, total = np.float32(1) / scales[row, 0], 0
        for index in range(len(padded)):
            halves[row, index] = rounded = np.int32(np.rint(padded[index] * factor))
            total += int(rounded)
        scales[row, 1] = total


@kernel()
def _run_tasks(
    rows: Ints,
    row_scales: Floats,
    blocks: Longs,
    code: int,
    words: Ints,
    scales: Ints,
    out: Floats,
    runs: Longs,
    thread: int,
) -> None:
    """Multiply blocks of rows by panels, a chunk at a time."""
    unpacked, tile = aligned(_MOST_CHUNK * PANEL), aligned(TILE_ROWS * PANEL)
    sums, (_, panels, chunks, size) = aligned(_BLOCK_ROWS * PANEL), words.shape
    task = claim_task(runs, thread)
    while task >= 0:
        block, panel = divmod(task, panels)
        first, count, corner = blocks[block, 0], blocks[block, 1], (blocks[block, 2] * panels + panel) * chunks
        sums[: count * PANEL], tiles = 0, -(-count // TILE_ROWS)
        unpacks = code in (_E4M3, _E2M1) or (code == _UINT4 and tiles > 2)
        for chunk in range(chunks):
            start, source = (corner + chunk) * size, chunk * rows.shape[1] + first
            prefetch(scales, (corner + chunk + 8) * PANEL)
            if unpacks:
                _unpack(code, words, start, size, unpacked)
            for part in range(tiles):  # Even tiles, since one of few rows would wait for its sums.
                row = count * part // tiles
                height = count * (part + 1) // tiles - row
                _multiply_tile(code, unpacks, height, rows, source + row, words, start, unpacked, tile)
                _add_tile(code, height, tile, row_scales, source + row, scales, corner + chunk, sums, row)
        for row in range(count):
            at = (first + row) * out.shape[1] + panel * PANEL
            store(out, at, load(sums, row * PANEL))
            store(out, at + LANES, load(sums, row * PANEL + LANES))
        task = claim_task(runs, thread)


@inline_kernel
def _unpack(code: int, words: Ints, start: int, size: int, out: Floats) -> None:
    """Unpack one chunk of a panel into the words that a microkernel reads."""
    for index in range(0, size, LANES):
        prefetch(words, start + index + _AHEAD)
        packed = load(words, start + index)
        if code == _UINT4:
            for part in range(4):
                store(out, 4 * index + part * LANES, field(packed, part, 4))
        elif code == _E2M1:
            for part in range(4):
                store(out, 4 * index + part * LANES, twice_e2m1(field(packed, part, 4)))
        else:
            for part in range(4):
                store(out, 4 * index + part * LANES, e4m3(packed, part))


@inline_kernel
def _multiply_tile(
    code: int,
    is_unpacked: bool,
    height: int,
    rows: Ints,
    row: int,
    words: Ints,
    start: int,
    unpacked: Floats,
    tile: Floats,
) -> None:
    """Multiply one chunk of so many rows by that of a panel: its `words` from `start` on, or else those `unpacked`."""
    steps = rows.shape[2]
    if code == _E4M3:
        _float_product(height, steps, rows, row * steps, steps, unpacked, 0, tile, 0, PANEL)
    elif is_unpacked:
        _integer_product(height, steps, rows, row * steps, steps, unpacked, 0, tile, 0, PANEL)
    elif code == _UINT4:
        _nibble_product(height, steps, rows, row * steps, steps, words, start, tile, 0, PANEL)
    else:
        _byte_product(height, steps, rows, row * steps, steps, words, start, tile, 0, PANEL)


@inline_kernel
def _add_tile(
    code: int, height: int, tile: Floats, row_scales: Floats, row: int, scales: Ints, chunk: int, sums: Floats, at: int
) -> None:
    """Apply a chunk's zero points and scales to a tile, and add it to the rows of `sums` from `at` on."""
    for half in (0, LANES):
        marked = load(scales, chunk * PANEL + half)
        scale, minus_zero = scale_of(marked), splat(0) - zero_of(marked)
        for line in range(height):
            product, place = load(tile, line * PANEL + half), (at + line) * PANEL + half
            if code != _E4M3:
                product = fma(minus_zero, broadcast(row_scales, 2 * (row + line) + 1), to_floats(product))
            store(sums, place, fma(product, scale * broadcast(row_scales, 2 * (row + line)), load(sums, place)))
