"""The search over options, against a made-up model whose every probability is known."""

import math
import random
from functools import cache

import pytest

from decode_service.engine.messages import OutputToken
from decode_service.frontend.scoring.option_tree import OptionTree
from tests.support.seeds import seeds

TOKENS, END = 12, 0


def model_of(seed, sharpness):
    @cache
    def logprobs(before):
        draw = random.Random(f"{seed} {before}").gauss
        logits = [draw(0, sharpness) for _ in range(TOKENS)]
        return [logit - math.log(sum(map(math.exp, logits))) for logit in logits]

    return logprobs


def search(tree, logprobs, listed):
    """Run all probes, and count the tokens that they score."""
    count = 0
    while probes := [*tree.probes()]:
        for tokens, start in probes:
            rows = [(tokens[at], logprobs(tokens[:at])) for at in range(start, len(tokens))]
            top = [tuple(sorted(enumerate(row), key=lambda pair: -pair[1])[:listed]) for _, row in rows]
            scored = [
                OutputToken(token, logprob=row[token], alternatives=best)
                for (token, row), best in zip(rows, top, strict=True)
            ]
            tree.observe(tokens[:start], scored)
            count += len(scored)
    return count


@pytest.mark.parametrize("seed", seeds(60))
def test_the_probabilities_are_within_the_tolerance_of_scoring_every_option(seed):
    rng = random.Random(seed)
    logprobs, tolerance = model_of(seed, rng.choice([0.5, 3, 8])), rng.choice([0, 1e-3, 0.05])
    words = {(*rng.choices(range(1, rng.randint(3, TOKENS)), k=rng.randint(0, 5)), END) for _ in range(40)}
    options = [[] for _ in range(len(words) // 2)]
    for index, word in enumerate(sorted(words)):
        options[index % len(options)].append(word)
    weights = [sum(math.exp(sum(logprobs(w[:at])[t] for at, t in enumerate(w))) for w in own) for own in options]
    search(tree := OptionTree(options, tolerance), logprobs, rng.choice([0, 2, TOKENS]))
    errors = [abs(found - weight / sum(weights)) for found, weight in zip(tree.probabilities(), weights, strict=True)]
    assert sum(errors) / 2 <= tolerance + 1e-9


def test_a_sure_model_is_asked_about_little_but_its_answer():
    def logprobs(before):
        return [math.log(0.9999 if token == (3, 4, 5, END)[len(before)] else 1e-5) for token in range(TOKENS)]

    options = [[(first, second, 5, END)] for first in range(1, TOKENS) for second in range(1, TOKENS)]
    assert search(tree := OptionTree(options, 1e-3), logprobs, TOKENS) == 4
    assert tree.probabilities()[options.index([(3, 4, 5, END)])] > 0.999


def test_options_too_unlikely_for_a_float_are_still_told_apart():
    options = [[(1,) * 400 + (END,)], [(1,) * 399 + (2, END)]]
    search(tree := OptionTree(options, 0), lambda _: [-5.0, -5.0, -5 - math.log(3)], 3)
    assert tree.probabilities() == pytest.approx([0.75, 0.25])


def test_a_spelling_that_starts_another_keeps_its_weight():
    search(
        tree := OptionTree([[(1,)], [(1, 2)], [(2,)]], 0), lambda _: [math.log(share) for share in (0.1, 0.4, 0.5)], 1
    )
    assert tree.probabilities() == pytest.approx([4 / 11, 2 / 11, 5 / 11])
