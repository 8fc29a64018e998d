"""Picks one token from one row of logits. A cut-off keeps every token that ties with the last one that it needs."""

import numpy as np

from decode_service.kernels.interface import GREEDY_BELOW, NO_TOKEN
from guiderail_shared.jit import Bits, Floats, Ints, kernel


def sample(
    logits: Floats, mask: Bits | None, temperature: float, top_k: int, top_p: float, min_p: float, noise: float
) -> int:
    """Sample a token that the mask allows, or return `NO_TOKEN`. Overwrites `logits`.

    `noise`, in [0, 1), is a point along the kept tokens' weights in the order of their ids.
    """
    token = int(logits.argmax())
    if mask is not None and not (temperature < GREEDY_BELOW and mask[token >> 5] >> (token & 31) & 1):
        _apply_mask(logits, mask)
        token = int(logits.argmax())
    if not np.isfinite(logits[token]):
        return NO_TOKEN
    if temperature < GREEDY_BELOW:
        return token
    weights = np.exp((logits - logits[token]).clip(-1e6) / temperature)
    kept = np.flatnonzero(weights >= min_p if min_p else weights)
    if 0 < top_k < len(kept):
        kept = kept[weights[kept] >= np.partition(weights[kept], -top_k)[-top_k]]
    if top_p < 1:
        kept = kept[weights[kept] >= _top_p_threshold(weights[kept], top_p)]
    sums = weights[kept].cumsum(dtype=np.float64)
    return int(kept[np.searchsorted(sums, noise * sums[-1], side="right")])


@kernel()
def likeliest(logits: Floats, mask: Bits) -> int:
    """Return the mask's token with the greatest logit, and the first of any that tie."""
    best, peak = NO_TOKEN, -np.inf
    for word in range(len(mask)):
        for token in range(32 * word, min(32 * word + 32, len(logits)) if mask[word] else 0):
            if mask[word] >> (token & 31) & 1 and logits[token] > peak:
                best, peak = token, logits[token]
    return best


@kernel()
def top_tokens(logits: Floats, count: int) -> Ints:
    """List so many tokens with the greatest logits, best first. Few displace one, so it costs about one pass."""
    best, held, least = np.empty(min(count, len(logits)), np.int32), 0, np.float32(np.nan)
    for token in range(len(logits) if count else 0):
        if not logits[token] <= least:
            place = min(held, len(best) - 1)
            while place and logits[best[place - 1]] < logits[token]:
                best[place], place = best[place - 1], place - 1
            best[place], held = token, min(held + 1, len(best))
            least = logits[best[-1]] if held == len(best) else least
    return best


def _top_p_threshold(weights: Floats, top_p: float) -> float:
    """Return the least weight among the heaviest tokens that make up `top_p` of the total."""
    mass = float(weights.sum(dtype=np.float64))
    # Tokens this light sum to less than the tail, so they need not be sorted.
    falling = np.sort(weights[weights >= min((1 - top_p) * mass / len(weights), 1)])[::-1]
    return float(falling[np.searchsorted(falling[:-1].cumsum(dtype=np.float64), top_p * mass)])


@kernel()
def _apply_mask(logits: Floats, bits: Bits) -> None:
    """Set banned tokens' logits to -inf. Every logit has a bit, since the model's head is cut to the vocabulary."""
    for word in range((len(logits) + 31) // 32):
        part, allowed = logits[32 * word : 32 * word + 32], bits[word]
        for index in range(len(part)):
            part[index] = part[index] if allowed >> index & 1 else -np.inf
