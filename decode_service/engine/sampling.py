"""States how to sample a row before its logits exist, and holds what comes of it.

The order is: log-probabilities, penalties and bias, the grammar's mask, temperature and the cut-offs, and last the
redirect of a banned sample. Randomness is a function of seed, choice and position alone, so batching, preemption and
drafts cannot change a reply.
"""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from decode_service.engine.messages import EngineRequest, SamplingParams
from decode_service.engine.structured.redirects import Redirect
from guiderail_shared.jit import Floats, Ints
from guiderail_shared.masks.builder import Mask
from guiderail_shared.matcher.states import GrammarState

_LAST_RESORT = -1e30  # Below any real logit, yet above a masked one: the grammar overrules `min_tokens`.
_NOISE_BYTES = 3  # As many as a float32 holds exactly.


class SamplerSettings(NamedTuple):
    """The numbers that a sampling kernel takes for one row. `noise` is its random number, in [0, 1)."""

    temperature: float
    top_k: int  # 0 for all.
    top_p: float
    min_p: float
    noise: float


GREEDY = SamplerSettings(0, 0, 1, 0, 0)


class LogitAdjustments(NamedTuple):
    """The penalties and biases of one row, for distinct tokens.

    A logit is divided by its penalty, or multiplied by it if negative. Then its offset is added.
    """

    tokens: Ints
    penalties: Floats
    offsets: Floats


class SamplingRow(NamedTuple):
    """All that it takes to pick a token from one row of logits."""

    state: GrammarState | None  # Whose mask it is.
    mask: Mask | None
    settings: SamplerSettings
    adjustments: LogitAdjustments | None = None
    alternatives: int | None = None  # How many of the likeliest tokens to report. None asks for no log-probabilities.
    expected: int = 0  # Besides the sample, the one token whose log-probability may be needed.
    redirect: Redirect | None = None  # If there is one, the mask is its own, and the likeliest ending is needed too.
    needs_wish: bool = False  # Whether the likeliest token under no mask is needed.

    @property
    def endings(self) -> Mask | None:
        return self.redirect.endings if self.redirect else None

    @classmethod
    def of(
        cls,
        request: EngineRequest,
        tokens: Sequence[int],
        guessed: Sequence[int],
        state: GrammarState | None = None,
        mask: Mask | None = None,
        expected: int = 0,
        redirect: Redirect | None = None,
    ) -> "SamplingRow":
        """Make the row for the token that follows `tokens`, which start with the prompt, and then `guessed`."""
        sampling, generated = request.sampling, len(tokens) + len(guessed) - len(request.prompt)
        settings = GREEDY
        if sampling.temperature:
            # A sample that only decides whether the model thinks is followed by another for the same position.
            position = -1 if request.reasoning and request.snapshot and not generated and mask is None else generated
            digest = blake2b(b"%d %d %d" % (sampling.seed, request.choice, position), digest_size=_NOISE_BYTES)
            noise, top_k = int.from_bytes(digest.digest()) / 256**_NOISE_BYTES, min(max(sampling.top_k, 0), 1 << 24)
            settings = SamplerSettings(sampling.temperature, top_k, sampling.top_p, sampling.min_p, noise)
        # Before prose, a stop token of the request's own may be part of the structure.
        goes_on = generated < sampling.min_tokens and (mask is None or not request.has_prose)
        adjustments = _adjustments(sampling, tokens, guessed, generated, goes_on)
        if redirect and state and state.row.complete and generated < sampling.min_tokens:
            redirect = None  # A vote to end the value could end the reply.
        mask = redirect.mask if redirect else mask
        needs_wish = request.reports_wishes and not (redirect and redirect.intent.is_layout)
        return cls(state, mask, settings, adjustments, sampling.top_logprobs, expected, redirect, needs_wish)


class SampleResult(NamedTuple):
    """What sampling gave for one row. `ending` and `wish` mean something only if the row asked for them."""

    token: int  # Negative if none can follow.
    ending: int = -1
    wish: int = -1
    logprobs: Mapping[int, float] = {}  # Of that token and the expected one.
    alternatives: tuple[tuple[int, float], ...] = ()
    rank: int | None = None  # Of the expected token.


def _adjustments(
    sampling: SamplingParams, tokens: Sequence[int], guessed: Sequence[int], generated: int, goes_on: bool
) -> LogitAdjustments | None:
    """Work out a row's penalties and biases. If the reply `goes_on`, its stop tokens become a last resort."""
    is_penalized = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
    if not (is_penalized or sampling.logit_bias or goes_on):
        return None
    history = np.array([*tokens, *guessed] if is_penalized else [], np.int32)
    own, counts = np.unique(history[len(history) - generated :], return_counts=True)
    seen = np.unique(history) if sampling.repetition_penalty != 1 else own
    biased, stops = (
        np.array([*one], np.int32) for one in (sampling.logit_bias, sampling.stop_tokens if goes_on else ())
    )
    adjusted = np.unique(np.concatenate([seen, biased, stops]))
    penalties, offsets = np.ones(len(adjusted), np.float32), np.zeros(len(adjusted), np.float32)
    penalties[adjusted.searchsorted(seen)] = sampling.repetition_penalty
    offsets[adjusted.searchsorted(own)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    offsets[adjusted.searchsorted(biased)] += [*sampling.logit_bias.values()]
    offsets[adjusted.searchsorted(stops)] = _LAST_RESORT
    return LogitAdjustments(adjusted, penalties, offsets) if len(adjusted) else None
