import pytest

import guiderail
from guiderail.dsl.choices import mean_logprob


def entries(*logprobs):
    return [[logprob, 1, ""] for logprob in logprobs]


@pytest.mark.parametrize(
    ("method", "best"),
    [
        (guiderail.token_length_normalized, 2),
        (guiderail.greedy_token_selection, 0),  # It ties with the next, and goes on at -1 where that has -3.
        (guiderail.unconditional_likelihood_normalized, 1),  # -2 - -4.5, against -1 - 0 and -0.5 - -0.25.
    ],
)
def test_each_method_ranks_choices_as_sglang_defines_it(method, best):
    scored = [entries(-1), entries(-1, -3), entries(-2, 0, 0, 0), []]
    scores = {
        "input_token_logprobs": scored,
        "normalized_prompt_logprobs": list(map(mean_logprob, scored)),
        "unconditional_token_logprobs": [entries(None), entries(None, -9), entries(None, -1, 0, 0), []],
    }
    keys = method.rank(scores)
    assert keys.index(max(keys)) == best


def test_a_method_is_not_named_by_text():
    with pytest.raises(TypeError, match="greedy_token_selection"):
        guiderail.select("x", ["a"], choices_method="greedy")
