"""Reasoning, streamed fields and structural tags in a chat."""

import json
import re

import httpx2
import openai
import pytest

from tests.decode_service.api.dialects.asking import (
    HELLO,
    THINK,
    TOKENIZER,
    A,
    Light,
    chat,
    function,
    post,
    streamed,
)


@pytest.mark.parametrize("is_opened", [False, True])
def test_reasoning_has_its_own_field_and_budget(served, is_opened):
    bias = {A: 100} if is_opened else {THINK: 100}
    fields = {"chat_template_kwargs": {"thinks": is_opened}, "logit_bias": bias, "regex": "[0-9]{3}", "max_tokens": 40}
    for budget, count in (({}, 30), ({"thinking_token_budget": 4}, 4), ({"reasoning_effort": "low"}, 10)):
        message = chat(served, **fields, **budget).message
        assert message.reasoning == message.reasoning_content == ("a" if is_opened else "<think>") * count
        assert message.content.isdigit() and len(message.content) == 3
    chunks = streamed(served, **fields)
    assert (
        "".join(getattr(chunk.delta, "reasoning", "") for chunk in chunks) == chat(served, **fields).message.reasoning
    )
    usage = served.client.chat.completions.create(model="tiny", messages=HELLO, extra_body=fields).usage
    assert usage.completion_tokens - usage.completion_tokens_details.reasoning_tokens == 3


def test_fields_are_announced_once_they_are_complete(served):
    schema = {"type": "array", "items": Light.model_json_schema(), "minItems": 2, "maxItems": 2}
    text, announced = "", []
    for chunk in streamed(served, json_schema=schema, stream_options={"include_fields": True}):
        text += chunk.delta.content
        announced += [
            (field["pointer"], field["value"], len(text)) for field in getattr(chunk, "guiderail", {}).get("fields", [])
        ]
    expected = [
        pair
        for index, item in enumerate(json.loads(text))
        for pair in (*((f"/{index}/{key}", item[key]) for key in item), (f"/{index}", item))
    ]
    assert [one[:2] for one in announced] == expected
    assert announced[0][2] < len(text) / 2


def test_the_schema_is_shown_first_with_its_references_written_out(served):
    level = {"enum": ["p0", "p1"], "description": "p0 is urgent"}
    httpx2.post(f"{served.registry_url}/subjects/level/versions", json={"schema": level}).raise_for_status()
    node = {"properties": {"level": {"$ref": "registry:level/1"}, "next": {"$ref": "#/$defs/node"}}}
    fields = {"json_schema": {"items": {"$ref": "#/$defs/node"}, "$defs": {"node": node}}, "schema_in_prompt": True}
    shown = {"items": {"properties": {"level": level, "next": {"$ref": "#/items"}}}}
    prompt = post(served, "tokenize", messages=HELLO, **fields).json()["prompt"]
    assert prompt.startswith(f"system: Answer with JSON that fits this schema:\n{json.dumps(shown)}<turn>user")
    chat(served, **fields)
    other = post(served, "v1/chat/completions", messages=[{"role": "user", "content": "Bye"}], max_tokens=9, **fields)
    assert other.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > len(json.dumps(shown))
    tool = function("set", {"properties": {"level": {"$ref": "registry:level/1"}}})
    assert "p0 is urgent" in post(served, "tokenize", messages=HELLO, tools=[tool]).json()["prompt"]


def test_a_structural_tag_is_enforced_and_its_special_tokens_are_written_out(served):
    structures = [{"begin": "<|python_tag|>f", "schema": {"enum": [1, 2]}, "end": ";"}]
    form = {"type": "structural_tag", "structures": structures, "triggers": ["<|python_tag|>"]}
    fields = {
        "logit_bias": {TOKENIZER.encode("<|python_tag|>")[0]: 100},
        "structured_outputs": {"whitespace": "compact"},
    }
    text = chat(served, **fields, response_format=form, max_tokens=8).message.content
    assert re.fullmatch(r"(<\|python_tag\|>f[12];){2}", text)
    structures[0]["schema"] = {"pattern": "(a)\\1"}
    with pytest.raises(openai.BadRequestError, match=r"response_format.structures.0.*backreference"):
        chat(served, response_format=form)


def test_a_grammar_that_shapes_the_thought_holds_from_the_start(served):
    grammar = 'root ::= <think> "a" </think> <|python_tag|> "b"'
    message = chat(served, grammar=grammar, logit_bias={THINK: 100}).message
    assert (message.content, message.model_extra) == ("<think>a</think><|python_tag|>b", {})
