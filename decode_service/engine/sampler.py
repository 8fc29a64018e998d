"""Picks one token from one row of logits.

The order is: log-probabilities, penalties and bias, the grammar's mask, then temperature and the cut-offs. Randomness
is a function of seed, choice and position alone, so batching, preemption and drafts cannot change a reply.
"""

import numpy as np
from numpy.typing import NDArray

from decode_service.engine.messages import Request, Sampling, Token
from shared.jit import Bits, Floats, kernel

_GREEDY_BELOW = 1e-5
_LAST_RESORT = -1e30  # Below any real logit, yet above a masked one: the grammar overrules `min_tokens`.


class SamplingError(RuntimeError):
    """No token can be chosen."""


def sample(logits: Floats, mask: Bits | None, request: Request, tokens: list[int]) -> int:
    """The token after these, which start with the prompt. Overwrites `logits`."""
    sampling, generated = request.sampling, len(tokens) - len(request.prompt)
    _adjust(logits, sampling, tokens, generated)
    # Before prose, a stop token of the request's own may be part of the structure.
    if generated < sampling.min_tokens and (mask is None or not request.has_prose):
        logits[list(sampling.stop_tokens)] = _LAST_RESORT
    if mask is not None:
        _apply_mask(logits, mask)
    token = int(logits.argmax())
    if not np.isfinite(logits[token]):
        raise SamplingError("no token can follow: the model's logits are not finite, or it cannot spell the grammar")
    if sampling.temperature < _GREEDY_BELOW:
        return token
    noise = np.random.default_rng([sampling.seed % 2**64, request.choice, generated]).random()
    return _draw(np.exp((logits - logits[token]).clip(-1e6) / sampling.temperature), sampling, noise)


def scored(token: Token, logprobs: Floats, alternatives: int) -> Token:
    top = _largest(logprobs, alternatives)
    pairs = tuple(zip(top.tolist(), logprobs[top].tolist(), strict=True))
    return token._replace(logprob=float(logprobs[token.id]), alternatives=pairs)


def _adjust(logits: Floats, sampling: Sampling, tokens: list[int], generated: int) -> None:
    if sampling.repetition_penalty != 1:
        seen = np.unique(tokens)
        logits[seen] *= np.where(logits[seen] > 0, 1 / sampling.repetition_penalty, sampling.repetition_penalty)
    if generated and (sampling.presence_penalty or sampling.frequency_penalty):
        seen, counts = np.unique(tokens[-generated:], return_counts=True)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())


def _draw(weights: Floats, sampling: Sampling, noise: float) -> int:
    """The likeliest token has weight 1."""
    kept = np.flatnonzero(weights >= sampling.min_p if sampling.min_p else weights)
    if 0 < sampling.top_k < len(kept):
        kept = kept[_largest(weights[kept], sampling.top_k)]
    if sampling.top_p < 1:
        mass = float(weights[kept].sum(dtype=np.float64))
        # Tokens this light sum to less than the tail, so they need not be sorted.
        kept = kept[weights[kept] >= min((1 - sampling.top_p) * mass / len(kept), 1)]
        kept = kept[np.argsort(-weights[kept], kind="stable")]
        kept = kept[: np.searchsorted(weights[kept].cumsum(dtype=np.float64), sampling.top_p * mass) + 1]
    sums = weights[kept].cumsum(dtype=np.float64)
    return int(kept[np.searchsorted(sums, noise * sums[-1])])


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The indexes of the largest values, in falling order."""
    indexes = np.argpartition(-values, min(count, len(values) - 1))[:count]
    return indexes[np.argsort(-values[indexes], kind="stable")]


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


@kernel()
def _apply_mask(logits: Floats, bits: Bits) -> None:
    """There is a bit for every logit: the model's head is cut to the vocabulary."""
    for word in range((len(logits) + 31) // 32):
        part, allowed = logits[32 * word : 32 * word + 32], bits[word]
        for index in range(len(part)):
            part[index] = part[index] if allowed >> index & 1 else -np.inf
