"""Computes the attention of a prompt's rows, one tile in each program, and writes it straight to the output.

This is bound by arithmetic and not by memory, so the inner loop does as little as it can. Keys that every row of the
tile sees need no mask, which leaves only the diagonal and a window's far edge. Scores are in base 2, so that scaling
one and subtracting the peak is a single multiply-add.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from decode_service.kernels.gpu import tasks
from decode_service.kernels.gpu.shapes import Shape
from decode_service.kernels.interface import Scoring

_FIELDS, _LOG2_E = tl.constexpr(tasks.TILE_FIELDS), tl.constexpr(math.log2(math.e))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    tiles: Tensor,
    scoring: Scoring,
    shape: Shape,
    out: Tensor,
) -> None:
    """Fill in the rows of `out` that belong to a tile."""
    (kv_heads, capacity, size), (lanes, block, warps, stages) = keys.shape, shape.tile
    tensors = tiles, queries, keys, values, slots, scoring.sinks, out
    sizes = queries.shape[1], shape.group, size, shape.padded, lanes, block
    if len(tiles) > 1:
        # Programs start in the order of the first axis, so all heads of the longest tile come before the next.
        _attend_tile[kv_heads, len(tiles) - 1](
            *tensors, capacity, scoring.window, scoring.scale, scoring.cap, *sizes, num_warps=warps, num_stages=stages
        )


@triton.jit(do_not_specialize=["capacity", "window"])
def _attend_tile(
    tiles: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Compute one tile for one KV head."""
    kv_head, number = tl.program_id(0), tl.program_id(1)
    if number >= tl.load(tiles):
        return
    tile, lanes, dims = tiles + (number + 1) * _FIELDS, tl.arange(0, LANES), tl.arange(0, PADDED)[None, :]
    rows, end = tl.load(tile + 1), tl.load(tile + 3)
    slots += tl.load(tile + 2)
    pool = kv_head.to(tl.int64) * capacity * SIZE
    keys, values = keys + pool, values + pool
    head, position = kv_head * GROUP + lanes % GROUP, end - rows + lanes // GROUP
    own = ((tl.load(tile) + lanes // GROUP).to(tl.int64) * HEADS + head)[:, None] * SIZE + dims
    is_own = (position < end)[:, None] & (dims < SIZE)
    query = tl.load(queries + own, is_own, 0)

    # Every row sees the positions from `clear` to `diagonal`, which are whole blocks. Some see those from `low`.
    low = tl.maximum(end - rows + 1 - window, 0)
    edge_blocks = tl.cdiv(tl.maximum(end - window, 0) - low, BLOCK)
    clear = low + edge_blocks * BLOCK
    diagonal = clear + tl.maximum(end - rows + 1 - clear, 0) // BLOCK * BLOCK

    peak, mass = tl.load(sinks + head) * _LOG2_E, tl.full([LANES], 1, tl.float32)
    total = tl.zeros([LANES, PADDED], tl.float32)
    for start in range(clear, diagonal, BLOCK):
        at = tl.load(slots + start + tl.arange(0, BLOCK)).to(tl.int64)[:, None] * SIZE + dims
        scores, factor = _scores(query, _read(keys + at, dims < SIZE, query), scale, CAP)
        peak, mass, total = _accumulate(scores, factor, _read(values + at, dims < SIZE, query), peak, mass, total)
    for turn in range(edge_blocks + tl.cdiv(tl.maximum(end - diagonal, 0), BLOCK)):
        index = tl.where(turn < edge_blocks, low, diagonal - edge_blocks * BLOCK) + turn * BLOCK + tl.arange(0, BLOCK)
        at = tl.load(slots + tl.minimum(index, end - 1)).to(tl.int64)[:, None] * SIZE + dims
        scores, factor = _scores(query, _read(keys + at, dims < SIZE, query), scale, CAP)
        age = (position[:, None] - index[None, :]).to(tl.uint32)  # So one test also hides what lies ahead.
        scores = tl.where(age < window.to(tl.uint32), scores, -float("inf"))
        peak, mass, total = _accumulate(scores, factor, _read(values + at, dims < SIZE, query), peak, mass, total)
    tl.store(out + own, total / mass[:, None], is_own)


@triton.jit
def _read(places: tl.tensor, inside: tl.tensor, query: tl.tensor) -> tl.tensor:
    """Load from the pool, which may be in FP8, in the queries' type."""
    return tl.load(places, inside, 0.0).to(query.dtype)


@triton.jit
def _scores(query: tl.tensor, key: tl.tensor, scale: tl.tensor, CAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return a block's scores up to a positive factor, and the factor that gives them in base 2."""
    scores, factor = tl.dot(query, tl.trans(key), input_precision="ieee"), scale * _LOG2_E
    if CAP > 0:
        scores, factor = 2 * tl.sigmoid(scores * (2 * scale / CAP)) - 1, tl.full([], CAP * _LOG2_E, tl.float32)
    return scores, factor


@triton.jit
def _accumulate(
    scores: tl.tensor, factor: tl.tensor, value: tl.tensor, peak: tl.tensor, mass: tl.tensor, total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a block to an online softmax: the peak score, and the weights and weighted values relative to it."""
    higher = tl.maximum(peak, tl.max(scores, 1) * factor)
    weights, shrink = tl.exp2(scores * factor - higher[:, None]), tl.exp2(peak - higher)
    total = tl.dot(weights.to(value.dtype), value, total * shrink[:, None], input_precision="ieee")
    return higher, mass * shrink + tl.sum(weights, 1), total
