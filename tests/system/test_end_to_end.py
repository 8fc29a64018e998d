"""`guiderail serve` with a real model, used as the README shows."""

import asyncio
import json
import os
import subprocess
import sys
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

import guiderail
from benchmarks import reference, tickets
from benchmarks.accuracy import stated
from benchmarks.accuracy.asking import Server, ask
from benchmarks.accuracy.cases import first_json
from tests.support import programs
from tests.support.models import SMALL_MODEL
from tests.support.paths import EXAMPLES
from tests.support.schemas import is_valid
from tests.support.services import serve

EXAMPLE = EXAMPLES / "quickstart.py"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serve(SMALL_MODEL, tmp_path_factory.mktemp("real")) as server:
        yield server


def test_the_quickstart_registers_a_schema_and_gets_a_reply_that_fits(served):
    urls = {"OPENAI_BASE_URL": f"{served.url}/v1", "REGISTRY_URL": served.registry_url}
    output = subprocess.check_output([sys.executable, EXAMPLE], env=os.environ | urls, text=True)
    reply, grammar = map(json.loads, output.rstrip().rsplit("\n", 1))
    assert reply.keys() == {"product", "priority"}
    assert (grammar["subject"], grammar["version"]) == ("ticket", 1)


def test_the_sdk_parses_a_reply_into_a_pydantic_model(served):
    class City(BaseModel):
        name: str = Field(max_length=20)
        country: Literal["France", "Japan", "Peru"]

    class Trip(BaseModel):
        stops: list[City] = Field(min_length=1, max_length=2)
        days: int | None = Field(ge=1, le=30)

    messages = [{"role": "user", "content": "As JSON: a trip of 3 days to Paris."}]
    reply = served.client.chat.completions.parse(
        model=SMALL_MODEL, messages=messages, response_format=Trip, temperature=0
    )
    assert reply.choices[0].message.parsed.stops[0].name == "Paris"


def test_a_plain_reply_is_the_models_own(served):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chunks = list(
        served.client.chat.completions.create(model=SMALL_MODEL, messages=messages, temperature=0, stream=True)
    )
    assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_mixed_traffic_is_batched_valid_and_mostly_right(served, tokenizer):
    steps = served.metric("steps_total")
    traffic = reference.Traffic(reference.Variant.MIXED)
    done = asyncio.run(reference.run_round(f"{served.url}/v1", traffic, range(8), concurrency=8))
    assert all(is_valid(tickets.schema(), reply.text) for reply in done.replies[::2])
    assert reference.summarize([done], traffic, tokenizer)["accuracy"] > 0.7
    assert served.metric("steps_total") - steps < 140
    assert served.metric("prompt_tokens_cached_total") > 7 * 300


@pytest.mark.parametrize("name", programs.NAMES)
def test_the_example_programs(served, name):
    programs.check(name, sys.executable, served.url)


def test_select_scores_whole_options(served):
    @guiderail.function
    def complete(s):
        s += "Every morning I get in and drive to work in my" + guiderail.select("word", [" carpet", " vehicle"])

    state = complete.run(backend=guiderail.RuntimeEndpoint(served.url))
    carpet, vehicle = state.get_meta_info("word")["normalized_prompt_logprobs"]
    assert state["word"] == " vehicle" and carpet < vehicle < 0


def test_each_choices_method_has_its_own_favourite(served):
    def pick(text, choices, **method):
        @guiderail.function
        def complete(s):
            s += text + guiderail.gen("word", choices=choices, **method)

        return complete.run(backend=guiderail.RuntimeEndpoint(served.url))["word"]

    # One has the likelier first token, and the other the likelier rest.
    city = "The capital of France is", [" Paris zzq xkcd", " not London, but Paris"]
    assert pick(*city) == pick(*city, choices_method=guiderail.token_length_normalized) == city[1][1]
    assert pick(*city, choices_method=guiderail.greedy_token_selection) == city[1][0]
    # The first is likely anywhere, and the second only here.
    told = "My cat is called Zorblax Quuxington. I live with", [" the United States of America", " Zorblax Quuxington"]
    assert pick(*told, choices_method=guiderail.unconditional_likelihood_normalized) == told[1][1]


def test_a_model_with_no_tools_of_its_own_calls_one_and_reads_the_result(served):
    class Weather(BaseModel):
        city: Literal["Paris", "Tokyo", "Lima"]

    messages, fields = [{"role": "user", "content": "What is the weather in Tokyo?"}], {"model": SMALL_MODEL}
    fields |= {"tools": [openai.pydantic_function_tool(Weather)], "temperature": 0, "max_tokens": 100}
    message = (
        served.client.chat.completions.parse(messages=messages, tool_choice="required", **fields).choices[0].message
    )
    assert message.tool_calls[0].function.parsed_arguments.city == "Tokyo"
    messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "It is 31 degrees."}]
    reply = served.client.chat.completions.create(messages=messages, tool_choice="none", **fields)
    assert "31" in reply.choices[0].message.content


def test_the_values_that_a_prompt_states_survive_the_constraint(served):
    url, cases = f"{served.url}/v1", list(stated.cases())[:16]
    run = asyncio.run(ask(Server("defaults", url, {"max_tokens": 40}), cases, concurrency=16))
    assert sum(case.score(first_json(run.replies[case.id])).right for case in cases) >= 12


def test_the_client_says_which_values_a_bound_has_cut(served):
    class Box(BaseModel):
        label: str = Field(max_length=5)
        width: int = Field(le=100)
        height: int

    prompt = 'Repeat this JSON: {"label": "Kitchen plates", "width": 250, "height": 30, "depth": 7}'
    with guiderail.Client(served.url) as client:
        reply = client.generate(prompt, Box, temperature=0, max_tokens=60)
    assert reply.value == Box(label="Kitch", width=25, height=30)
    assert [tuple(one.values()) for one in reply.overruled_fields] == [("/label", "maxLength"), ("/width", "maximum")]


@pytest.mark.parametrize("on_budget", ["close", "close_as_stop"])
def test_a_tools_arguments_come_in_the_models_order_and_are_reported_by_call(served, on_budget):
    properties = {"height": {"type": "integer"}, "width": {"type": "integer", "maximum": 99}}
    tool = {"name": "crop", "parameters": {"type": "object", "properties": properties, "required": list(properties)}}
    (choice,) = served.client.chat.completions.create(
        model=SMALL_MODEL,
        messages=[{"role": "user", "content": 'Call crop with exactly these arguments: {"width": 400, "height": 30}'}],
        tools=[{"type": "function", "function": tool}],
        tool_choice={"type": "function", "function": {"name": "crop"}},
        temperature=0,
        extra_body={"on_budget": on_budget},
    ).choices
    assert list(json.loads(choice.message.tool_calls[0].function.arguments).items()) == [("width", 40), ("height", 30)]
    assert choice.guiderail["overruled_fields"] == [{"field": "/tool_calls/0/width", "keyword": "maximum"}]
