"""Masks and samples rows of logits with no sort, in two launches whose grids depend only on the shape.

A *group* is the 32 tokens of one word of a mask. The first launch spreads each row over the card, reads it once, and
sums up each group: its greatest logit under each mask, and its weight. The second has a program for each row, which
chooses a group from those summaries and then a token within it. Only `cutoffs` reads more of the row again.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from decode_service.kernels.gpu.cutoffs import apply_cutoffs
from decode_service.kernels.gpu.groups import GROUP, Row, kept_weights, load_groups, masked
from decode_service.kernels.interface import GREEDY_BELOW, NO_TOKEN

_GREEDY_BELOW, _NO_TOKEN, _LOG2_E = tl.constexpr(GREEDY_BELOW), tl.constexpr(NO_TOKEN), tl.constexpr(math.log2(math.e))
_PIECE = 128  # Groups in one program of the first launch.
_TURN = 256  # Groups that the second reads at a time: one for each thread.


def sample(logits: Tensor, masks: Tensor, mask_rows: Tensor, settings: Tensor) -> Tensor:
    (rows, size), stride = logits.shape, logits.stride(0)
    groups = triton.cdiv(size, GROUP.value)
    # Loads are 16 bytes wide only if a row's end is a multiple of that, so a gap after the row is read too.
    sizes = size, stride, max(min(stride, size + -size % 8), size), masks.shape[1], groups
    peaks, masses = logits.new_empty(rows, 3, groups), logits.new_empty(rows, groups, dtype=torch.float32)
    listed, tokens = (logits.new_empty(shape, dtype=torch.int32) for shape in ((rows, groups), (3, rows)))
    tensors = logits, masks, mask_rows, settings, peaks, masses
    _summarize[rows, triton.cdiv(groups, _PIECE)](*tensors, *sizes, _PIECE)
    # With no more registers than that, a processor takes two rows at once.
    _choose[(rows,)](*tensors, listed, tokens, *sizes, triton.next_power_of_2(groups), _TURN, num_warps=8, maxnreg=128)
    return tokens


@triton.jit
def _summarize(
    logits: tl.tensor,
    masks: tl.tensor,
    mask_rows: tl.tensor,
    settings: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    READABLE: tl.constexpr,
    WORDS: tl.constexpr,
    GROUPS: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """Store each group's peak under the first mask, the second and none, and its weight relative to the first."""
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    first, second = tl.load(mask_rows + 2 * row).to(tl.int64), tl.load(mask_rows + 2 * row + 1).to(tl.int64)
    temperature, inside = tl.load(settings + 5 * row), groups < GROUPS
    values, peaks = load_groups(logits + row * STRIDE, groups, SIZE, READABLE), peaks + 3 * GROUPS * row + groups
    peak = tl.max(values, 1)
    tl.store(peaks + 2 * GROUPS, peak, inside)
    if second >= 0:
        tl.store(peaks + GROUPS, tl.max(masked(values, masks + second * WORDS, inside, groups), 1), inside)
    if first >= 0:
        values = masked(values, masks + first * WORDS, inside, groups)
        peak = tl.max(values, 1)
    tl.store(peaks, peak, inside)
    if temperature >= _GREEDY_BELOW:
        base = tl.where(tl.abs(peak) < float("inf"), peak, 0)
        weights = tl.exp2((values - base[:, None]) * _rate(temperature))
        tl.store(masses + GROUPS * row + groups, tl.sum(weights, 1), inside)


@triton.jit
def _choose(
    logits: tl.tensor,
    masks: tl.tensor,
    mask_rows: tl.tensor,
    settings: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    listed: tl.tensor,
    tokens: tl.tensor,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    READABLE: tl.constexpr,
    WORDS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    TURN: tl.constexpr,
) -> None:
    """Pick one row's three tokens."""
    index, rows, groups = tl.program_id(0).to(tl.int64), tl.num_programs(0), tl.arange(0, BLOCK)
    logits, settings, inside = logits + index * STRIDE, settings + 5 * index, groups < GROUPS
    peaks, masses = peaks + 3 * GROUPS * index + groups, masses + GROUPS * index
    first, second = tl.load(mask_rows + 2 * index).to(tl.int64), tl.load(mask_rows + 2 * index + 1).to(tl.int64)

    own = tl.load(peaks + 2 * GROUPS, inside, -float("inf")).to(tl.float32)
    peak, token = _likeliest(logits, masks, first < -1, own, SIZE, READABLE)  # Under no mask.
    tl.store(tokens + 2 * rows + index, token)
    ending = tl.full([], _NO_TOKEN, tl.int32)
    if second >= 0:
        ends = tl.load(peaks + GROUPS, inside, -float("inf")).to(tl.float32)
        score, best = _likeliest(logits, masks + second * WORDS, second >= 0, ends, SIZE, READABLE)
        ending = tl.where(tl.abs(score) < float("inf"), best, ending)
    tl.store(tokens + rows + index, ending)
    if first >= 0:
        own = tl.load(peaks, inside, -float("inf")).to(tl.float32)
        peak, token = _likeliest(logits, masks + first * WORDS, first >= 0, own, SIZE, READABLE)

    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    if tl.abs(peak) == float("inf"):
        token = tl.full([], _NO_TOKEN, tl.int32)
    elif temperature >= _GREEDY_BELOW:
        row = Row(logits, masks + first * WORDS, first >= 0, peak, _rate(temperature), tl.load(settings + 3))
        weights = tl.load(masses + groups, inside, 0) * tl.exp2((own - peak) * row.rate)
        floor, top_k = tl.full([], -float("inf"), tl.float32), tl.where(top_k < SIZE, top_k, 0)
        if (top_k > 0) | (top_p < 1) | (row.min_p > 0):
            listed += GROUPS * index
            floor, weights = apply_cutoffs(row, own, weights, top_k, top_p, listed, masses, SIZE, READABLE, TURN)
        point = tl.load(settings + 4) * tl.sum(weights)
        group = _holder(weights, point)
        point -= tl.sum(tl.where(groups < group, weights, 0))
        _, kept = kept_weights(row, group + tl.arange(0, 1), floor, SIZE, READABLE)
        token = group * GROUP + _holder(tl.reshape(kept, [GROUP]), point)
    tl.store(tokens + index, token)


@triton.jit
def _rate(temperature: tl.tensor) -> tl.tensor:
    """Return the factor that turns a difference of logits into an exponent of 2."""
    return tl.full([], _LOG2_E, tl.float32) / temperature


@triton.jit
def _likeliest(
    logits: tl.tensor,
    mask: tl.tensor,
    is_masked: tl.tensor,
    peaks: tl.tensor,
    SIZE: tl.constexpr,
    READABLE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the greatest logit under a mask and the first token that has it, given each group's peak under it."""
    peak, group = tl.max(peaks, 0, return_indices=True)
    groups = group + tl.arange(0, 1)
    values = masked(load_groups(logits, groups, SIZE, READABLE), mask, is_masked, groups)
    return peak, group * GROUP + tl.argmax(tl.reshape(values, [GROUP]), 0)


@triton.jit
def _holder(weights: tl.tensor, point: tl.tensor) -> tl.tensor:
    """Find the weight that holds a point, when they are laid end to end. However the sums round, it is not a zero."""
    places = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, places, 0))
    return tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > point), places, last))
