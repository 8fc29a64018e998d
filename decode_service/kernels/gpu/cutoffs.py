"""Finds the least logit that top-k and top-p keep in a row. Tokens that tie with it are kept too.

The groups' summaries bound that *floor* from below, and only the groups that reach the bound are read again. They are
few unless the distribution is flat. Each reading tries 16 floors at once, spread over the numbers that the logits' type
can hold, so a cut-off takes at most four readings of 16-bit logits, and eight of float32.
"""

import triton
import triton.language as tl

from decode_service.kernels.gpu.groups import GROUP, Row, kept_weights

_WAYS = tl.constexpr(16)
_DEEPEST = tl.constexpr(150.0)  # A weight of 2 to the minus this is 0 in float32.
_HALVINGS = tl.constexpr(12)  # Of that depth, which finds the bound's weight to within 3%.


@triton.jit
def apply_cutoffs(
    row: Row,
    peaks: tl.tensor,
    weights: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    listed: tl.tensor,
    scratch: tl.tensor,
    SIZE: tl.constexpr,
    READABLE: tl.constexpr,
    TURN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the floor, and the weight that each group keeps. `listed` and `scratch` have room for every group."""
    groups, mass = tl.arange(0, peaks.shape[0]), tl.sum(weights)
    floor = _bound(row, peaks, weights, top_k, tl.where(row.min_p > 0, 0, (1 - top_p) * mass))
    is_listed = (weights > 0) & (peaks >= floor) & (tl.exp2((peaks - row.peak) * row.rate) >= row.min_p)
    count = tl.sum(is_listed.to(tl.int32))
    tl.store(listed + tl.cumsum(is_listed.to(tl.int32), 0) - 1, groups, is_listed)
    tl.debug_barrier()  # Threads now read what others have written.
    if top_k > 0:
        floor = _search(row, listed, count, floor, top_k, True, SIZE, READABLE, TURN)
    if top_p < 1:
        if (top_k > 0) | (row.min_p > 0):  # Its share is of what those have left.
            mass = _weigh(row, listed, count, floor, scratch, SIZE, READABLE, TURN)
        floor = _search(row, listed, count, floor, top_p * mass, False, SIZE, READABLE, TURN)
    _weigh(row, listed, count, floor, scratch, SIZE, READABLE, TURN)
    tl.debug_barrier()
    return floor, tl.load(scratch + groups, is_listed, 0)


@triton.jit
def _bound(row: Row, peaks: tl.tensor, weights: tl.tensor, top_k: tl.tensor, tail: tl.tensor) -> tl.tensor:
    """Find a logit below which nothing is kept: `top_k` groups reach it, or else at most `tail` can lie under it."""
    step = tl.full([], _DEEPEST, tl.float32) / row.rate
    bound = row.peak - step
    for _ in range(_HALVINGS):
        step /= 2
        trial = tl.minimum(bound + step, row.peak)
        if top_k > 0:
            holds = tl.sum((peaks >= trial).to(tl.float32)) >= top_k
        else:
            holds = tl.sum(tl.minimum(weights, tl.exp2((trial - row.peak) * row.rate) * GROUP)) < tail
        bound = tl.where(holds, trial, bound)
    return bound


@triton.jit
def _search(
    row: Row,
    listed: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    goal: tl.tensor,
    COUNTS: tl.constexpr,
    SIZE: tl.constexpr,
    READABLE: tl.constexpr,
    TURN: tl.constexpr,
) -> tl.tensor:
    """Raise a floor for as long as the count or the weight of the tokens that reach it is at least the goal."""
    dtype: tl.constexpr = row.logits.dtype.element_ty
    low, high = _ordinal(floor, dtype), _ordinal(row.peak, dtype)
    while low < high:
        step = (high - low) // _WAYS + 1
        trials = tl.minimum(low + step * tl.arange(0, _WAYS), high)
        floors, totals = _number(trials, dtype), tl.zeros([_WAYS, TURN], tl.float32)
        for start in range(0, count, TURN):
            values, weights = kept_weights(row, _turn(listed, start, count, SIZE, TURN), floor, SIZE, READABLE)
            # With the groups last, each has a thread of its own, and this sum crosses no threads.
            reaches = (tl.trans(values)[:, None, :] >= floors[None, :, None]).to(tl.float32)
            totals += tl.sum(reaches if COUNTS else reaches * tl.trans(weights)[:, None, :], 0)
        low = tl.max(tl.where(tl.sum(totals, 1) >= goal, trials, low))
        high = tl.minimum(low + step - 1, high)
    return _number(low, dtype)


@triton.jit
def _weigh(
    row: Row,
    listed: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    READABLE: tl.constexpr,
    TURN: tl.constexpr,
) -> tl.tensor:
    """Store the weight that each listed group keeps above a floor, and return their sum."""
    totals = tl.zeros([TURN], tl.float32)
    for start in range(0, count, TURN):
        groups = _turn(listed, start, count, SIZE, TURN)
        weights = tl.sum(kept_weights(row, groups, floor, SIZE, READABLE)[1], 1)
        tl.store(out + groups, weights, groups * GROUP < SIZE)
        totals += weights
    return tl.sum(totals)


@triton.jit
def _turn(listed: tl.tensor, start: tl.tensor, count: tl.tensor, SIZE: tl.constexpr, TURN: tl.constexpr) -> tl.tensor:
    """Load the next listed groups, and fill up with one that lies beyond the row."""
    places = start + tl.arange(0, TURN)
    return tl.load(listed + places, places < count, SIZE)


@triton.jit
def _ordinal(number: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round a number to a float type, and count how many of that type's steps it lies from 0."""
    bits = tl.abs(number).to(dtype).to(tl.int32 if dtype == tl.float32 else tl.int16, bitcast=True).to(tl.int64)
    return tl.where(number < 0, -bits, bits)


@triton.jit
def _number(ordinal: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Undo `_ordinal`, and return a float32."""
    size = tl.abs(ordinal).to(tl.int32 if dtype == tl.float32 else tl.int16).to(dtype, bitcast=True).to(tl.float32)
    return tl.where(ordinal < 0, -size, size)
