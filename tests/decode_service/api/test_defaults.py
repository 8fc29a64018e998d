"""The defaults from flags and from a generation config reach every route, and only where a request is silent."""

import json

import httpx2
import pytest

from tests.support.services import serve

DEFAULTS = '{"temperature": 0, "max_new_tokens": 20}'
STYLE = "--whitespace", "compact", "--key-order", "any", "--extra-keys", "declared"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    with serve(
        tiny_model, tmp_path_factory.mktemp("defaults"), "--override-generation-config", DEFAULTS, *STYLE
    ) as server:
        yield server


def post(served, path, body):
    return httpx2.post(served.url + path, json=body, timeout=60).raise_for_status().json()


@pytest.mark.parametrize(
    ("path", "body", "tokens"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, 20),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 25}, 25),
        ("/v1/completions", {"prompt": "Hello"}, 16),
    ],
)
def test_a_silent_request_gets_the_default_budget_unless_its_route_has_a_lower_one(served, path, body, tokens):
    assert post(served, path, body | {"ignore_eos": True})["usage"]["completion_tokens"] == tokens


def test_the_default_budget_lowers_that_of_a_route_and_the_default_temperature_holds(served):
    body = {"text": "Hello", "sampling_params": {"ignore_eos": True}}
    first, second = (post(served, "/generate", body)["output_ids"] for _ in range(2))
    assert len(first) == 20 and first == second


def test_flags_set_the_style_and_a_request_overrides_it(served):
    schema = {"type": "object", "properties": {"z": {"const": 1}, "a": {"const": [1, 2]}}, "required": ["z", "a"]}

    def text(**given):
        body = {"structured_outputs": {"json": schema | {"additionalProperties": True}, **given}}
        fields = {"max_tokens": 30, "logit_bias": {"64": 100, "11": 50}}  # The tokens of `a` and the comma.
        return served.client.completions.create(model=None, prompt="a", extra_body=body, **fields).choices[0].text

    assert text() == '{"a":[1,2],"z":1}'
    assert text(whitespace="spaced", key_order="declared") == json.dumps({"z": 1, "a": [1, 2]})
