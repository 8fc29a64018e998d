"""Applies the repetition, presence and frequency penalties in one launch, with a program for each row.

A program first counts the tokens of its reply. It then goes through its whole text, and swaps each token's count for a
mark. Of the threads that hold the same token, only one gets the count, so each logit is written once and no order of
the threads can change its rounding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def penalize(logits: Tensor, history: Tensor, rows: Tensor, spans: Tensor, strengths: Tensor) -> None:
    size = logits.shape[1]
    counts = logits.new_zeros(len(rows), size, dtype=torch.int32)
    _penalize[(len(rows),)](logits, history, rows, spans, strengths, counts, size, logits.stride(0), _BLOCK)


@triton.jit
def _penalize(
    logits: tl.tensor,
    history: tl.tensor,
    rows: tl.tensor,
    spans: tl.tensor,
    strengths: tl.tensor,
    counts: tl.tensor,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    own = tl.program_id(0).to(tl.int64)
    logits, counts = logits + tl.load(rows + own).to(tl.int64) * STRIDE, counts + own * SIZE
    spans, strengths = spans + 3 * own, strengths + 3 * own
    start, reply, end = tl.load(spans), tl.load(spans + 1), tl.load(spans + 2)
    repetition, presence, frequency = tl.load(strengths), tl.load(strengths + 1), tl.load(strengths + 2)
    for first in range(reply, end, BLOCK):
        tokens, inside = _load_tokens(history, first, end, SIZE, BLOCK)
        tl.atomic_add(counts + tokens, 1, inside, sem="relaxed")
    tl.debug_barrier()
    for first in range(tl.where(repetition == 1, reply, start), end, BLOCK):
        tokens, inside = _load_tokens(history, first, end, SIZE, BLOCK)
        count = tl.atomic_xchg(counts + tokens, -1, inside, sem="relaxed")
        is_first = inside & (count >= 0)
        values = tl.load(logits + tokens, is_first, 0)
        values = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
        tl.store(logits + tokens, values - tl.where(count > 0, presence + frequency * count, 0), is_first)


@triton.jit
def _load_tokens(
    history: tl.tensor, first: tl.tensor, end: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load a block of tokens, and tell which lie before `end` and have a logit."""
    indexes = first + tl.arange(0, BLOCK)
    tokens = tl.load(history + indexes, indexes < end, SIZE)
    return tokens, tokens < SIZE
