"""SGLang's ways for `select` to pick a choice from the log-probabilities of its tokens."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from guiderail.http import Json

Entries = Sequence[Sequence[Any]]  # For each token of a choice: its log-probability, its id and its text.


class ChoicesMethod(NamedTuple):
    """`rank` gives each choice a key, of which the greatest wins, from the scores that `select` keeps."""

    rank: Callable[[Json], Sequence[Any]]
    requires_unconditional_logprobs: bool = False


def mean_logprob(entries: Entries) -> float:
    return fmean(entry[0] for entry in entries) if entries else -math.inf


def _by_mean(scores: Json) -> list[float]:
    return list(scores["normalized_prompt_logprobs"])


def _token_by_token(scores: Json) -> list[list[float]]:
    """Compare first tokens, and later ones only in a tie. A choice that has ended goes on with its own mean."""
    scored: list[Entries] = scores["input_token_logprobs"]
    longest = max(map(len, scored))
    return [[entry[0] for entry in own] + [mean_logprob(own)] * (longest - len(own)) for own in scored]


def _by_gain(scores: Json) -> list[float]:
    """Take from each mean that of the same tokens with no text before them. A first token then counts as certain."""
    pairs = zip(scores["normalized_prompt_logprobs"], scores["unconditional_token_logprobs"], strict=True)
    return [mean - fmean([entry[0] or 0 for entry in alone] or [0]) for mean, alone in pairs]


token_length_normalized = ChoicesMethod(_by_mean)
greedy_token_selection = ChoicesMethod(_token_by_token)
unconditional_likelihood_normalized = ChoicesMethod(_by_gain, requires_unconditional_logprobs=True)
