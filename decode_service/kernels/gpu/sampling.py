"""Masks and samples a row of logits in one program, with no sort.

Weights lie between 0 and 1, where floats are ordered as their bits are. So each cut-off is a floor on those bits, found
by bisection. A greedy row needs none of that, and reads its logits once, and once more for each mask that bans
the likeliest token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from decode_service.kernels.interface import GREEDY_BELOW, NO_TOKEN

_GREEDY_BELOW, _NO_TOKEN = tl.constexpr(GREEDY_BELOW), tl.constexpr(NO_TOKEN)
_ONE = tl.constexpr(0x3F800000)  # The bits of 1.0, the weight of the likeliest token.
_BLOCK = 8192


def sample(logits: Tensor, masks: Tensor, mask_rows: Tensor, settings: Tensor) -> Tensor:
    rows, size = logits.shape
    tokens, block = logits.new_empty((3, rows), dtype=torch.int32), min(triton.next_power_of_2(size), _BLOCK)
    _sample[(rows,)](logits, masks, mask_rows, settings, tokens, size, masks.shape[1], block, num_warps=16)
    return tokens


@triton.jit
def _sample(
    logits: tl.tensor,
    masks: tl.tensor,
    mask_rows: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    logits, settings = logits + row * SIZE, settings + row * 5
    mask_row, endings_row = tl.load(mask_rows + 2 * row), tl.load(mask_rows + 2 * row + 1)
    mask, is_masked = masks + mask_row.to(tl.int64) * WORDS, mask_row >= 0
    top, unmasked = _argmax(logits, masks, mask_row < -1, SIZE, BLOCK)  # Under no mask.
    endings, has_endings = masks + endings_row.to(tl.int64) * WORDS, endings_row >= 0
    score, ending = _masked_argmax(logits, endings, has_endings, top, unmasked, SIZE, BLOCK)
    tl.store(tokens + rows + row, tl.where(has_endings & (tl.abs(score) < float("inf")), ending, _NO_TOKEN))
    tl.store(tokens + 2 * rows + row, unmasked)
    peak, token = _masked_argmax(logits, mask, is_masked, top, unmasked, SIZE, BLOCK)
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    if tl.abs(peak) == float("inf"):
        token = tl.full([], _NO_TOKEN, tl.int32)
    elif temperature >= _GREEDY_BELOW:
        for start in range(0, SIZE, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            weights = tl.exp((_masked(logits, mask, is_masked, ids, SIZE) - peak) / temperature)
            tl.store(logits + ids, weights, ids < SIZE)
        tl.debug_barrier()  # Threads now read what others have written.
        floor = tl.maximum(tl.load(settings + 3).to(tl.int32, bitcast=True), 1)
        if top_k > 0:
            floor = _bisect(logits, floor, top_k, True, SIZE, BLOCK)
        if top_p < 1:
            floor = _bisect(logits, floor, top_p * _measure(logits, floor, False, SIZE, BLOCK)[0], False, SIZE, BLOCK)
        point = tl.load(settings + 4) * _measure(logits, floor, False, SIZE, BLOCK)[0]
        token = _draw(logits, floor, point, SIZE, BLOCK)
    tl.store(tokens + row, token)


@triton.jit
def _masked(logits: tl.tensor, mask: tl.tensor, is_masked: tl.tensor, ids: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    words = tl.load(mask + (ids >> 5), is_masked & (ids < SIZE), -1)
    return tl.where((words >> (ids & 31)) & 1 != 0, tl.load(logits + ids, ids < SIZE, -float("inf")), -float("inf"))


@triton.jit
def _argmax(
    logits: tl.tensor, mask: tl.tensor, is_masked: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the greatest logit, and the first token that has it. What is not a number counts as infinite."""
    peaks, owners = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = _masked(logits, mask, is_masked, ids, SIZE)
        values = tl.where(values == values, values, float("inf"))
        peaks, owners = tl.maximum(peaks, values), tl.where(values > peaks, ids, owners)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, owners, SIZE))


@triton.jit
def _masked_argmax(
    logits: tl.tensor,
    mask: tl.tensor,
    is_masked: tl.tensor,
    peak: tl.tensor,
    token: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return `_argmax` under a mask, given its result under none. The row is read again only if that is banned."""
    if (tl.load(mask + (token >> 5), is_masked, -1) >> (token & 31)) & 1 == 0:
        peak, token = _argmax(logits, mask, is_masked, SIZE, BLOCK)
    return peak, token


@triton.jit
def _measure(
    weights: tl.tensor, floor: tl.tensor, COUNTS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the count or the sum of the weights from the floor up, the least of them, and the greatest other."""
    totals = tl.zeros([BLOCK], tl.float32)
    above, below = tl.full([BLOCK], _ONE, tl.int32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, SIZE, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(weights + ids, ids < SIZE, 0)
        bits = values.to(tl.int32, bitcast=True)
        totals += (bits >= floor).to(tl.float32) if COUNTS else tl.where(bits >= floor, values, 0)
        above = tl.where(bits >= floor, tl.minimum(above, bits), above)
        below = tl.where(bits >= floor, below, tl.maximum(below, bits))
    return tl.sum(totals), tl.min(above), tl.max(below)


@triton.jit
def _bisect(
    weights: tl.tensor, floor: tl.tensor, goal: tl.tensor, COUNTS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Find the highest floor that still leaves the goal. Each bound moves to a weight that exists, to save turns."""
    ceiling = tl.full([], _ONE, tl.int32)
    while floor < ceiling:
        total, above, below = _measure(weights, ceiling - (ceiling - floor) // 2, COUNTS, SIZE, BLOCK)
        floor, ceiling = tl.where(total >= goal, above, floor), tl.where(total >= goal, ceiling, below)
    return floor


@triton.jit
def _draw(weights: tl.tensor, floor: tl.tensor, point: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Return the last kept token that begins at or before the point. However the sums round, there is one."""
    block, rest = tl.zeros([], tl.int32), point
    for start in range(0, SIZE, BLOCK):
        total = tl.sum(_kept(weights, floor, start + tl.arange(0, BLOCK), SIZE))
        is_reached = (total > 0) & (point >= 0)
        block, rest = tl.where(is_reached, start, block), tl.where(is_reached, point, rest)
        point -= total
    ids = block + tl.arange(0, BLOCK)
    values = _kept(weights, floor, ids, SIZE)
    first = tl.min(tl.where(values > 0, ids, SIZE))
    return tl.max(tl.where((values > 0) & (tl.cumsum(values, 0) - values <= rest), ids, first))


@triton.jit
def _kept(weights: tl.tensor, floor: tl.tensor, ids: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    values = tl.load(weights + ids, ids < SIZE, 0)
    return tl.where(values.to(tl.int32, bitcast=True) >= floor, values, 0)
