"""Reads a row of logits in groups of 32 tokens, each of which one word of a mask covers."""

from typing import NamedTuple

import triton
import triton.language as tl

GROUP = tl.constexpr(32)


class Row(NamedTuple):
    """A row that is being sampled. A token's weight is `2 ** ((logit - peak) * rate)`, so the likeliest has 1."""

    logits: tl.tensor
    mask: tl.tensor
    is_masked: tl.tensor
    peak: tl.tensor
    rate: tl.tensor
    min_p: tl.tensor


@triton.jit
def load_groups(logits: tl.tensor, groups: tl.tensor, SIZE: tl.constexpr, READABLE: tl.constexpr) -> tl.tensor:
    """Load `[group, token]` logits as float32. A NaN counts as infinite, and what lies beyond the row as -inf."""
    ids = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(logits + ids, ids < READABLE, -float("inf")).to(tl.float32)
    if READABLE > SIZE:
        values = tl.where(ids < SIZE, values, -float("inf"))
    return tl.where(values == values, values, float("inf"))


@triton.jit
def masked(values: tl.tensor, mask: tl.tensor, is_masked: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """Set banned tokens' logits to -inf, in the groups for which `is_masked` holds."""
    words = tl.load(mask + groups, is_masked, -1)
    return tl.where(words[:, None] & (1 << tl.arange(0, GROUP))[None, :] != 0, values, -float("inf"))


@triton.jit
def kept_weights(
    row: Row, groups: tl.tensor, floor: tl.tensor, SIZE: tl.constexpr, READABLE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return some groups' masked logits, and their weights, which are 0 under `min_p` or a `floor` on the logits."""
    is_masked = row.is_masked & (groups * GROUP < SIZE)
    values = masked(load_groups(row.logits, groups, SIZE, READABLE), row.mask, is_masked, groups)
    weights = tl.exp2((values - row.peak) * row.rate)
    return values, tl.where((values >= floor) & (weights >= row.min_p), weights, 0)
