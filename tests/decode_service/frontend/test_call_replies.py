"""Whole replies in each family's format, from a request through the real engine to the deltas of a choice."""

import asyncio
import json
from random import Random

import numpy as np
import pytest

from benchmarks.tool_formats import CALLS, SCHEMA
from decode_service.config import Capacity
from decode_service.frontend.errors import RequestError
from decode_service.frontend.output.choice import ChoiceDelta
from tests.support.call_templates import FAMILIES, HELLO, SYNTAXES, frontend_of, offering, written
from tests.support.engines import engine_of, finish
from tests.support.schemas import is_valid
from tests.support.scripts import closed

TRIP = closed(
    city={"type": "string", "minLength": 2}, days="integer", tags={"items": {"type": "string"}, "type": "array"}
)
LIMA = {"city": 'Lima, "Perú"', "days": 12, "tags": ["a", "b"]}


class Reciter:
    """A model that recites a script after its prompt, and skips as little as it can of what it may not say."""

    def __init__(self, vocabulary, script):
        self.start, self.passes, self._size = 0, 0, len(vocabulary)
        self._script, self._stored = [*script, min(vocabulary.stop_tokens)], np.zeros(1 << 14, np.int32)

    def __call__(self, batch):
        self._stored[batch.slots], self.passes = batch.tokens, self.passes + 1
        logits = np.full((len(batch.wanted), self._size), -999, np.float32)
        for row, wanted in zip(logits, batch.wanted, strict=True):
            rest = self._script
            for token in self._stored[batch.context[batch.starts[wanted] :][self.start : batch.positions[wanted] + 1]]:
                rest = rest[rest.index(token) + 1 :] if token in rest[:-1] else rest
            row[rest[::-1]] = np.arange(len(rest)) - len(rest)
        return logits


class Served:
    """An engine with jump-forward and drafts, whose model has one reply in mind."""

    def __init__(self, name, script):
        self.frontend = frontend = frontend_of(name)
        self.model = Reciter(frontend.vocabulary, frontend.encode(script))
        options = {"encode": frontend.encode, "free_rows": 50}
        self._engine = engine_of(self.model, frontend.vocabulary, Capacity(4096, 8192), **options)

    def deltas(self, fields):
        builder = self.frontend.prepare({"temperature": 0, "max_tokens": 400} | fields)
        request = builder.engine_request
        self.model.start = len(request.prompt)

        async def advance(events):
            return [await builder.advance(event) for event in events]

        return asyncio.run(advance(finish(self._engine, request)[request.id]))

    def choice(self, fields):
        whole = ChoiceDelta(0)
        for delta in self.deltas(fields):
            whole.extend(delta)
        return whole


def calling(name, arguments):
    thought = "Hm.<|end|><|start|>assistant" if name == "openai" else ""
    return Served(name, thought + written(name, arguments))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_streams_as_json_and_is_drafted_the_next_time(name):
    served, fields = calling(name, LIMA), offering(TRIP, on_budget="close_as_stop", stream=True)
    deltas = served.deltas(fields)
    pieces, passes = [call.arguments for delta in deltas for call in delta.calls], served.model.passes
    assert json.loads("".join(pieces)) == LIMA and len(pieces) > 8
    assert not any(delta.text for delta in deltas) and deltas[-1].finish_reason == "tool_calls"
    assert deltas[-1].details["overruled_fields"] == []
    served.choice(fields)
    passes, again = (passes, served.model.passes), served.choice(offering(TRIP))
    assert [json.loads(call.arguments) for call in again.calls] == [LIMA]
    assert again.details["drafted_tokens"] > 0 and served.model.passes - passes[1] < passes[0]


@pytest.mark.parametrize("step", [9, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FAMILIES)
def test_at_any_budget_a_call_is_valid_and_says_what_closing_touched(name, step):
    served, touched = calling(name, LIMA), set()
    whole = len(served.choice(offering(TRIP, tool_choice="required")).token_ids)
    for max_tokens in range(whole - 1, 0, -step):
        fields = offering(TRIP, tool_choice="required", max_tokens=max_tokens)
        try:
            kept = served.choice(fields | {"on_budget": "close_as_stop"})
        except RequestError as error:
            assert "no valid reply fits" in str(error)
            break
        ((call,), pointers), default = (kept.calls, kept.details["closed_fields"]), served.choice(fields)
        assert is_valid(TRIP, call.arguments) and len(kept.token_ids) <= max_tokens and not kept.text
        changed = {f"/tool_calls/0/{key}" for key, value in json.loads(call.arguments).items() if value != LIMA[key]}
        assert changed <= set(pointers)
        touched |= changed
        assert [json.loads(call.arguments) for call in default.calls] == [LIMA] * (not default.details["dropped_calls"])
    assert touched


@pytest.mark.parametrize("name", [*SYNTAXES, "glm47", "openai"])
@pytest.mark.parametrize(
    ("limits", "wanted", "field", "keyword"),
    [
        ({"type": "string", "maxLength": 4}, "MAIN ROAD", "", "maxLength"),
        ({"type": "string", "minLength": 4}, "AB", "", "minLength"),
        ({"enum": ["XY", "XZ"]}, "XW", "", "enum"),
        ({"type": "integer", "maximum": 99}, 123, "", "maximum"),
        ({"type": "array", "maxItems": 1}, [[], 2], "", "maxItems"),
        ({"type": "array", "items": {"type": "string", "pattern": "^[A-C]*$"}}, ["A", "BZ"], "/1", "pattern"),
    ],
)
def test_a_value_that_the_schema_overruled_is_named(name, limits, wanted, field, keyword):
    schema = closed(u="string", v=limits)
    choice = calling(name, {"u": "'é\n", "v": wanted}).choice(offering(schema, on_budget="close_as_stop"))
    assert is_valid(schema, choice.calls[0].arguments)
    assert choice.details["overruled_fields"] == [{"field": f"/tool_calls/0/v{field}", "keyword": keyword}]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_model_that_strays_gives_valid_calls_or_none_however_its_reply_ends(name):
    header = "<|channel|>commentary<|message|>Ok<|end|><|start|>assistant" if name == "openai" else "Ok "
    served = Served(name, THOUGHTS.get(name, "").partition("<|channel|>final")[0] + header + written(name, *CALLS))
    random, count = Random(name), 0
    for seed in range(45):
        on_budget, tool_choice = ("close", "close_as_stop", "cut")[seed % 3], random.choice(["auto", "required"])
        sampling = {"seed": seed, "temperature": random.choice([0, 0.3, 1]), "max_tokens": random.randint(150, 700)}
        choice = served.choice(offering(SCHEMA, on_budget=on_budget, tool_choice=tool_choice, **sampling))
        is_last_cut = on_budget == "cut" and choice.finish_reason == "length"
        for call in choice.calls[: -1 if is_last_cut else None]:
            assert is_valid(SCHEMA, call.arguments), seed
            count += 1
    assert count > 10


THOUGHTS = {
    "glm45": "<think>Hm.</think>\n",
    "gemma4": "<|channel>thought\nHm.<channel|>",
    "seed_oss": "<seed:think>Hm.</seed:think>",
    "openai": "Hm.<|end|><|start|>assistant<|channel|>final<|message|>",
}


@pytest.mark.parametrize("name", THOUGHTS)
@pytest.mark.parametrize("fields", [{}, {"json_schema": closed(n="integer")}])
@pytest.mark.parametrize("has_tools", [False, True])
def test_a_thought_stays_out_of_the_answer(name, fields, has_tools):
    served, fields = Served(name, THOUGHTS[name] + '{"n": 1}'), fields | (offering(TRIP) if has_tools else {})
    choice = served.choice({"messages": HELLO} | fields)
    assert (choice.reasoning, choice.text, choice.finish_reason) == ("Hm.", '{"n": 1}', "stop")
    choice = served.choice({"messages": HELLO, "thinking_token_budget": 1} | fields)
    assert (choice.reasoning, choice.text) == ("H", '{"n": 1}')


def test_an_answer_under_harmonys_header_is_closed_and_reported_like_any_other():
    schema = closed(a={"type": "string", "maxLength": 2}, b="string")
    served = Served("openai", THOUGHTS["openai"] + json.dumps({"a": "XYZ", "b": "Q" * 99}))
    choice = served.choice(offering(TRIP, json_schema=schema, max_tokens=60))
    assert is_valid(schema, choice.text) and choice.details["closed_fields"] == ["/b"]
    assert choice.details["overruled_fields"] == [{"field": "/a", "keyword": "maxLength"}]
