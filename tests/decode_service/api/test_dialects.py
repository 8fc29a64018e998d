"""Tools, reasoning and the other dialects, on a served tiny model whose template has both, through real clients."""

import json
import re
from typing import Literal

import httpx2
import lark
import openai
import pytest
import torch
from pydantic import BaseModel, Field
from transformers import AutoModelForCausalLM

from tests.compiler_service.frontends.guidance_sources import USUAL
from tests.support.guidance_judge import Judge
from tests.support.models import END, save_tiny_model
from tests.support.schemas import is_valid
from tests.support.services import serve
from tests.support.templates import tokenizer_with

TOKENIZER = tokenizer_with("hermes")
CALL, THINK, UNTHINK, A, BRACE, BREAK, SPACE = (
    TOKENIZER.encode(text)[0] for text in ("<tool_call>", "<think>", "</think>", "a", "{", "\n", " ")
)
HELLO = [{"role": "user", "content": "Hello"}]
SUMS = 'start: item ("+" item)?\nitem: /"[0-9]"/ | "(" start "\\n)"'


class Light(BaseModel):
    room: str = Field(max_length=5)
    level: Literal["warn", "warning"]


def function(name, parameters=None):
    return {"type": "function", "function": {"name": name, **({"parameters": parameters} if parameters else {})}}


def with_item(item):
    return {"properties": {"a": {"$ref": "#/$defs/Item"}}, "required": ["a"], "$defs": {"Item": item}}


LIGHT, NOTE = openai.pydantic_function_tool(Light), function("note", with_item({"type": "string"}))
SUM = {"type": "custom", "custom": {"name": "sum"}}
SUM["custom"]["format"] = {"type": "grammar", "grammar": {"syntax": "lark", "definition": SUMS}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    return save_tiny_model(folder, tokenizer=TOKENIZER, max_position_embeddings=20_000)


@pytest.fixture(scope="module")
def served(folder):
    # Scores are compared more finely than bfloat16 gives them.
    with serve(folder, folder, "--served-model-name", "tiny", "--dtype", "float32") as server:
        yield server
    assert "Traceback" not in server.log.read_text()


def chat(served, messages=HELLO, **fields):
    fields = {"seed": 0, "max_tokens": 200, **fields}
    return served.client.chat.completions.create(model="tiny", messages=messages, extra_body=fields).choices[0]


def streamed(served, **fields):
    fields = {"seed": 0, "max_tokens": 200, **fields}
    chunks = served.client.chat.completions.create(model="tiny", messages=HELLO, stream=True, extra_body=fields)
    return [chunk.choices[0] for chunk in chunks]


def post(served, route, **body):
    return httpx2.post(f"{served.url}/{route}", json=body, timeout=60)


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]


def test_a_named_tool_is_called_once_and_the_sdk_parses_it(served):
    named = {"type": "function", "function": {"name": "Light"}}
    (choice,) = served.client.chat.completions.parse(
        model="tiny", messages=HELLO, tools=[LIGHT], tool_choice=named
    ).choices
    (call,) = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Light)
    assert (choice.finish_reason, choice.message.content) == ("stop", None)


@pytest.mark.parametrize("on_budget", ["close", "close_as_stop"])
def test_parallel_calls_resolve_their_own_references_and_stream_as_they_read(served, on_budget):
    tools = [function("one", with_item({"const": 1})), function("two", with_item({"enum": ["x", "y"]})), function("z")]
    fields = {"tools": tools, "tool_choice": "required", "on_budget": on_budget, "logit_bias": {BREAK: 50}}
    fields["structured_outputs"] = {"whitespace": "spaced"}  # The bias is to bring further calls, not blank lines.
    choice = chat(served, **fields, max_tokens=500)
    allowed = {("one", '{"a": 1}'), ("two", '{"a": "x"}'), ("two", '{"a": "y"}'), ("z", "{}")}
    assert len(calls_of(choice)) > 5 and set(calls_of(choice)) <= allowed
    assert len({call.id for call in choice.message.tool_calls}) == len(calls_of(choice))
    assert choice.finish_reason == ("length" if on_budget == "close" else "tool_calls")
    with served.client.chat.completions.stream(
        model="tiny", messages=HELLO, extra_body={"seed": 0, "max_tokens": 500, **fields}
    ) as stream:
        list(stream)
        assert calls_of(stream.current_completion_snapshot.choices[0]) == calls_of(choice)
    assert len(calls_of(chat(served, **fields, parallel_tool_calls=False))) == 1
    some = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [function("z")]}}
    assert set(calls_of(chat(served, **fields | {"tool_choice": some}))) == {("z", "{}")}


def test_under_auto_the_model_chooses_between_text_an_answer_and_a_call(served):
    spoken = chat(served, tools=[LIGHT], logit_bias={A: 100}, max_tokens=9, on_budget="close_as_stop")
    assert (spoken.message.content, spoken.finish_reason, spoken.guiderail["closed_early"]) == (
        "a" * 9,
        "length",
        False,
    )
    assert chat(served, tools=[LIGHT], logit_bias={A: 100}, stop="aa").finish_reason == "stop"
    assert not chat(served, tools=[LIGHT], logit_bias={CALL: 100}, tool_choice="none").message.tool_calls
    answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": {"ok": True}}}}
    for fields in ({}, {"response_format": answer}):
        called = chat(served, tools=[LIGHT], logit_bias={CALL: 100, END: 50}, **fields)
        assert (called.finish_reason, called.message.content) == ("tool_calls", None)
        Light.model_validate_json(calls_of(called)[0][1])
    answered = chat(served, tools=[LIGHT], logit_bias={BRACE: 100}, response_format=answer)
    assert (answered.finish_reason, calls_of(answered)) == ("stop", [])
    assert json.loads(answered.message.content) == {"ok": True}


def test_a_call_that_had_to_be_closed_is_left_out_unless_the_caller_accepts_it(served):
    fields = {"tools": [NOTE], "tool_choice": "required", "logit_bias": {A: 100}, "max_tokens": 60}
    dropped, kept = chat(served, **fields), chat(served, **fields, on_budget="close_as_stop")
    assert (calls_of(dropped), dropped.finish_reason, dropped.guiderail["closed_early"]) == ([], "length", True)
    assert [call["name"] for call in dropped.guiderail["dropped_calls"]] == ["note"]
    assert not kept.guiderail["dropped_calls"]
    assert not any(chunk.delta.tool_calls for chunk in streamed(served, **fields))
    either = fields | {
        "tool_choice": "auto",
        "response_format": {"type": "json_object"},
        "logit_bias": {A: 99, CALL: 100},
    }
    for on_budget, max_tokens, name in (("close", 60, "note"), ("cut", 5, None)):
        (call,) = chat(served, **either | {"max_tokens": max_tokens}, on_budget=on_budget).guiderail["dropped_calls"]
        assert call["name"] == name and "max_tokens" in call["reason"]
    assert is_valid(NOTE["function"]["parameters"], calls_of(kept)[0][1])
    assert (kept.finish_reason, kept.guiderail["closed_fields"]) == ("tool_calls", ["/tool_calls/0/a"])
    fields |= {"tools": [function("aaaaaaaaaaaa"), function("b")], "max_tokens": 36, "on_budget": "close_as_stop"}
    steered = chat(served, **fields)
    assert (calls_of(steered), steered.guiderail["closed_fields"]) == ([("b", "{}")], ["/tool_calls/0"])


def test_a_custom_tools_input_follows_its_grammar(served):
    parser, fields = lark.Lark(SUMS), {"tools": [SUM], "tool_choice": {"type": "custom", "custom": {"name": "sum"}}}
    calls = [chat(served, **fields, seed=seed, on_budget="close_as_stop").message.tool_calls[0] for seed in range(6)]
    assert all(parser.parse(call.custom.input) for call in calls)
    assert any("\n" in call.custom.input for call in calls)


def custom_input(served, definition, **fields):
    tool = {"type": "custom", "name": "t", "format": {"type": "grammar", "syntax": "lark", "definition": definition}}
    fields = {"seed": 0, "max_output_tokens": 120, "parallel_tool_calls": False, **fields}
    response = served.client.responses.create(
        model="tiny", input="a", tools=[tool], tool_choice="required", extra_body=fields
    )
    return response.output[-1].input


def test_a_custom_tool_writes_patches_that_llguidance_accepts(served):
    grammar = {"type": "grammar", "syntax": "lark", "definition": USUAL["patch"]}
    fields = {"tools": [{"type": "custom", "name": "apply_patch", "format": grammar}], "tool_choice": "required"}
    fields |= {"parallel_tool_calls": False, "max_output_tokens": 200}
    for seed in range(3):
        extra = {"seed": seed, "on_budget": "close_as_stop"}
        (call,) = served.client.responses.create(model="tiny", input="Hello", **fields, extra_body=extra).output
        assert call.name == "apply_patch" and Judge(USUAL["patch"]).accepts(call.input.encode())


def test_a_custom_tool_is_read_as_guidance_and_a_grammar_as_lark_and_each_falls_back(served):
    only_guidance, only_lark = 'start: "a"{2} /(b?)/', 'start: twice{"a"}\ntwice{x}: x x'
    either, bias = "start: /a|ab/", {"logit_bias": {TOKENIZER.encode("b")[0]: 100}}  # Lark takes the first branch.
    for grammar, as_tool, as_field in ((only_guidance, "aab", "aab"), (only_lark, "aa", "aa"), (either, "ab", "a")):
        assert custom_input(served, grammar, **bias) == as_tool
        assert chat(served, grammar=grammar, **bias).message.content == as_field
    assert chat(served, structured_outputs={"guidance": either}, **bias).message.content == "ab"
    for kind, grammar in (("lark", only_guidance), ("guidance", only_lark)):
        with pytest.raises(openai.BadRequestError, match="at line 1"):
            chat(served, structured_outputs={kind: grammar})
    with pytest.raises(openai.BadRequestError, match=r"(?s)'t': as llguidance's Lark: templates.*As Lark: .*missing"):
        custom_input(served, only_lark + " missing")


def test_results_go_back_in_through_the_template(served):
    message = chat(served, tools=[function("z")], tool_choice="required", parallel_tool_calls=False).message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "42"}
    history = [*HELLO, message.model_dump(), result]
    prompt = post(served, "tokenize", messages=history, tools=[function("z")]).json()["prompt"]
    assert prompt.endswith('{"name": "z", "arguments": {}}\n</tool_call><turn>tool: 42<turn>assistant: ')
    assert chat(served, history, tools=[function("z")], max_tokens=1).finish_reason


def test_of_many_tools_only_one_that_changed_is_compiled_and_one_that_is_refused_is_named(served):
    def misses():
        return served.metric("grammar_cache_lookups_total", cache="plan", result="miss")

    tools = [function(f"t{n}", {"properties": {"k": {"const": n}}}) for n in range(150)]
    post(served, "tokenize", messages=HELLO, tools=tools).raise_for_status()
    before, tools[70] = misses(), function("t70", {"properties": {"k": {"const": "new"}}})
    post(served, "tokenize", messages=HELLO, tools=tools).raise_for_status()
    assert misses() - before == 2  # That tool, and the frame.
    tools[13] = function("bad", {"properties": {"k": {"pattern": "(a)\\1"}}})
    with pytest.raises(openai.BadRequestError, match=r"tool 'bad'.*backreference.*#/properties/k/pattern"):
        chat(served, tools=tools)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [NOTE, NOTE]}, "two tools"),
        ({"tools": [NOTE], "tool_choice": function("other")}, "not among"),
        ({"tool_choice": "required"}, "no tool"),
        ({"tools": [function("a b")]}, "tools.0.function.name"),
        ({"tools": [{"type": "web_search"}]}, "tools.0.type: tools of type 'web_search' are not supported"),
        ({"tools": [NOTE], "tool_choice": {"type": "function", "name": "note"}}, "needs a field of that name"),
        ({"tools": [NOTE], "tool_choice": {"type": "any"}}, "tool_choice.type: .* not 'any'"),
        ({"tools": [{"type": "namespace"}]}, "/v1/responses only"),
        ({"tools": [{"name": "a", "input_schema": {}}]}, "input_schema"),
        ({"tools": [function("a", {"type": "string"})]}, "of type 'object'"),
        ({"tools": [NOTE], "regex": "a", "tail": "text"}, "tail"),
        ({"tools": [NOTE], "tool_choice": "required", "max_tokens": 5}, "no valid reply fits"),
        ({"schema_in_prompt": True}, "needs a constraint"),
    ],
)
def test_what_cannot_be_honoured_is_refused(served, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(served, **fields)


PICTURE = "data:image/png;base64,AAAA"
SEEN = [{"type": "input_image", "image_url": PICTURE}]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
        ("v1/chat/completions", {"messages": [{"role": "tool", "content": [{"type": "image_url"}]}]}, "'image_url'"),
        ("v1/chat/completions", {"messages": [{**HELLO[0], "images": [PICTURE]}]}, "messages.0.images"),
        ("tokenize", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url'"),
        ("v1/completions", {"prompt": "a", "multi_modal_data": {"image": PICTURE}}, "multi_modal_data"),
        ("v1/responses", {"input": [{"role": "user", "content": SEEN}]}, "'input_image'"),
        ("v1/responses", {"input": [{"type": "function_call_output", "output": SEEN}]}, "'input_image'"),
        ("generate", {"text": "a", "image_data": PICTURE}, "image_data"),
    ],
)
def test_an_image_is_refused_by_name_in_every_dialect(served, route, body, cause):
    response = post(served, route, **body)
    assert response.status_code == 400 and cause in response.text and "only text is" in response.text


def test_the_formats_in_use_are_in_the_log_and_the_models_info(served):
    info = httpx2.get(f"{served.url}/model_info").json()
    assert (info["tool_call_parser"], info["reasoning_parser"]) == ("hermes", "think")
    assert "the format of tool calls is hermes, and of reasoning think" in served.log.read_text()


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


def test_responses_parse_and_stream_to_the_same_reply(served):
    extra = {"seed": 1, "chat_template_kwargs": {"thinks": True}, "thinking_token_budget": 5, "logit_bias": {A: 9}}
    fields = {"model": "tiny", "input": "Hello", "instructions": "Be brief", "text_format": Light, "extra_body": extra}
    whole = served.client.responses.parse(**fields, top_logprobs=1)
    with served.client.responses.stream(**fields, top_logprobs=1) as stream:
        events, final = list(stream), stream.get_final_response()
    assert isinstance(whole.output_parsed, Light) and final.output_parsed == whole.output_parsed
    assert [item.type for item in whole.output] == [item.type for item in final.output] == ["reasoning", "message"]
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for response in (whole, final):
        assert (
            bytes(byte for one in response.output[1].content[0].logprobs for byte in one.bytes)
            == whole.output_text.encode()
        )
    cut = served.client.responses.create(model="tiny", input="a", max_output_tokens=2, extra_body={"ignore_eos": True})
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )
    with pytest.raises(openai.BadRequestError, match="nothing is stored"):
        served.client.responses.create(model="tiny", input="a", previous_response_id=cut.id)


def test_responses_call_tools_and_take_their_results(served):
    tools = [
        {"type": "function", "name": "light", "parameters": Light.model_json_schema(), "strict": True},
        {"type": "custom", "name": "pin", "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{4}"}},
    ]
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}]
    for tool, key in zip(tools, ("arguments", "input"), strict=True):
        choice = {"type": tool["type"], "name": tool["name"]}
        fields = {"model": "tiny", "input": history, "tools": tools, "tool_choice": choice, "extra_body": {"seed": 0}}
        (call,) = served.client.responses.create(**fields).output
        with served.client.responses.stream(**fields) as stream:
            assert "".join(event.delta for event in stream if event.type.endswith(".delta")) == getattr(call, key)
        history += [call.to_dict(), {"type": f"{call.type}_output", "call_id": call.call_id, "output": "done"}]
    assert Light.model_validate_json(history[1]["arguments"]) and history[3]["input"].isdigit()
    longer, shorter = (
        served.client.responses.create(model="tiny", input=items, max_output_tokens=1).usage.input_tokens
        for items in (history, history[:-1])
    )
    assert longer - shorter == len("tool: done") + 1


def test_text_that_might_start_a_stop_string_still_comes_before_the_call(served):
    bias = {"logit_bias": {A: 100, CALL: 99}, "presence_penalty": 2, "frequency_penalty": 2, "temperature": 0}
    extra = {"stop": ["aZ"], "on_budget": "close_as_stop", **bias}
    tools = [{"type": "function", "name": "note", "parameters": NOTE["function"]["parameters"]}]
    fields = {"model": "tiny", "input": "a", "tools": tools, "max_output_tokens": 90, "top_logprobs": 1}
    whole = served.client.responses.create(**fields, extra_body=extra)
    *_, last = served.client.responses.create(**fields, extra_body=extra, stream=True)
    ours, theirs = (
        (one.output_text, len(one.output[0].content[0].logprobs), one.output[1].arguments)
        for one in (whole, last.response)
    )
    assert ours == theirs and ours[0].endswith("a") and json.loads(ours[2])


def test_a_schema_beside_another_type_of_format_is_honoured_or_refused(served):
    def respond(kind):
        return post(served, "v1/responses", input="a", text={"format": {"type": kind, "schema": {"const": [7]}}})

    *_, message = respond("json_object").json()["output"]  # Now and then, the model thinks first.
    assert json.loads(message["content"][0]["text"]) == [7]
    assert respond("text").status_code == 400


def test_prompt_scores_are_those_of_transformers(served, folder):
    ids = TOKENIZER.encode("The quick brown fox jumps over the lazy dog, and over it again and again and again.")
    logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([ids])).logits[0, :-1]
    expected = logits[:, : len(TOKENIZER)].log_softmax(1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0].tolist()
    batch = {"input_ids": [ids, ids], "return_logprob": True, "logprob_start_len": [0, 9], "top_logprobs_num": 2}
    replies = post(served, "generate", **batch, sampling_params={"max_new_tokens": 0}).json()
    for reply, start in zip(replies, (0, 9), strict=True):
        scores, tokens, _ = zip(*reply["meta_info"]["input_token_logprobs"], strict=True)
        assert (list(tokens), scores[0], reply["text"]) == (ids[start:], None, "")
        assert scores[1:] == pytest.approx(expected[start:], abs=1e-3)
        assert reply["meta_info"]["output_token_logprobs"] == []
    echoed = post(served, "v1/completions", prompt=ids, echo=True, logprobs=0, max_tokens=0).json()["choices"][0]
    assert echoed["logprobs"]["token_logprobs"] == [None, *(pytest.approx(one, abs=1e-3) for one in expected)]
    reply = post(served, "v1/completions", prompt=ids, prompt_logprobs=2, logprobs=1, max_tokens=1)
    (choice,) = reply.json()["choices"]
    first, *scored = choice["prompt_logprobs"]
    assert first is None and [len(top) for top in choice["logprobs"]["top_logprobs"]] == [1]
    for token, row, logprob, entries in zip(ids[1:], logits[:, : len(TOKENIZER)], expected, scored, strict=True):
        order = row.argsort(descending=True).tolist()
        assert entries[str(token)]["logprob"] == pytest.approx(logprob, abs=1e-3)
        assert {int(one): entry["rank"] for one, entry in entries.items()} == {
            one: 1 + order.index(one) for one in (token, *order[:2])
        }


def test_generate_takes_batches_streams_and_both_forms_of_a_schema(served):
    params = [{"json_schema": '{"const": [1]}'}, {"json_schema": {"const": [2]}}, {"ebnf": 'root ::= "x"'}]
    replies = post(served, "generate", text=["a", "b", "c"], sampling_params=params).json()
    assert ["".join(reply["text"].split()) for reply in replies] == ["[1]", "[2]", "x"]
    plain = {"logit_bias": {A: 100}, "max_new_tokens": 3, "top_k": -1, "regex": None, "stop_regex": []}
    *frames, done = post(served, "generate", text="a", sampling_params=plain, stream=True).text.split("data: ")[1:]
    last = json.loads(frames[-1])
    assert (last["text"], last["meta_info"]["finish_reason"]) == ("aaa", {"type": "length", "length": 3})
    assert all("aaa".startswith(json.loads(frame)["text"]) for frame in frames) and done == "[DONE]\n\n"
    stopped = post(served, "generate", text="a", sampling_params=plain | {"stop": "aa"}).json()
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": "aa"}
    number = {"regex": r"[-+]?[0-9]+[ \n]*", "stop": [" ", "\n"], "logit_bias": {SPACE: 100}}
    assert post(served, "generate", text="a", sampling_params=number).json()["text"].lstrip("+-").isdigit()
    assert post(served, "generate", text="a", regex="z", sampling_params=plain).json()["text"] == "z"
    for params in ({"regex": "y"}, {"max_new_tokens": 0}):
        assert post(served, "generate", text="a", regex="z", sampling_params=params).status_code == 400
    for wrong in ({}, {"text": "a", "sampling_params": {"stop_regex": "a"}}, {"text": ["a"], "sampling_params": []}):
        assert post(served, "generate", **wrong).status_code == 400


def test_a_flush_forgets_prefixes_and_tokens_make_the_round_trip(served):
    def cached():
        return post(served, "generate", text="flushed", sampling_params={"max_new_tokens": 0}).json()["meta_info"]

    assert [cached()["cached_tokens"] for _ in range(2)][1] == 6
    assert post(served, "flush_cache").is_success and cached()["cached_tokens"] == 0
    tokens = post(served, "tokenize", prompt="猫<think>", return_token_strs=True).json()
    assert (tokens["tokens"], tokens["token_strs"][-1]) == (TOKENIZER.encode("猫<think>"), "<think>")
    assert post(served, "detokenize", tokens=tokens["tokens"]).json() == {"prompt": "猫<think>"}
    assert post(served, "detokenize", tokens=[-1]).status_code == 400


def test_a_prompt_is_truncated_and_token_ids_are_returned(served):
    def complete(**fields):
        fields = {"prompt": "ab" * 15_000 + "cd", "return_token_ids": True, "max_tokens": 1} | fields
        return post(served, "v1/completions", **fields).json()["choices"][0]

    assert complete(truncate_prompt_tokens=3)["prompt_token_ids"] == TOKENIZER.encode("bcd")
    assert complete(truncate_prompt_tokens=3, truncation_side="right", echo=True, regex="z")["text"] == "abaz"
    assert len(complete(truncate_prompt_tokens=-1, max_tokens=19_995, regex="z")["prompt_token_ids"]) == 5
    fields = {"messages": HELLO, "return_token_ids": True, "logit_bias": {END: 100}, "regex": "ab+"}
    whole = post(served, "v1/chat/completions", **fields, prompt_logprobs=0).json()
    assert whole["prompt_token_ids"] == post(served, "tokenize", **fields).json()["tokens"]
    assert [list(one) for one in whole["prompt_logprobs"][1:]] == [[str(one)] for one in whole["prompt_token_ids"][1:]]
    first, *rest = served.client.chat.completions.create(model="tiny", messages=HELLO, stream=True, extra_body=fields)
    joined = [token for chunk in rest for token in chunk.choices[0].token_ids]
    assert joined == whole["choices"][0]["token_ids"] == [*TOKENIZER.encode("ab"), END]
    assert first.prompt_token_ids == whole["prompt_token_ids"]
    assert post(served, "v1/chat/completions", **fields, prompt_logprobs=1, stream=True).status_code == 400


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("v1/chat/completions", {"messages": HELLO, "max_tokens": 1}),
        ("v1/completions", {"prompt": "a", "max_tokens": 1}),
        ("v1/responses", {"input": "a", "max_output_tokens": 1}),
        ("generate", {"text": "a", "sampling_params": {"max_new_tokens": 1}}),
        ("tokenize", {"messages": HELLO}),
        ("tokenize", {"prompt": "a"}),
    ],
)
def test_every_route_names_what_it_ignores_and_refuses_a_stray_constraint(served, route, body):
    assert '"ignored_fields": ["user"]' in json.dumps(post(served, route, **body, model="tiny", user="ann").json())
    refused = post(served, route, **body, nvext={"guided_json": {"type": "object"}})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "nvext.guided_json")


def test_the_functions_of_a_namespace_are_called_under_it(served):
    level = {"properties": {"level": {"const": 3}}, "required": ["level"], "additionalProperties": False}
    members = [{"type": "function", "name": "dim", "parameters": level}]
    members.append({"type": "function", "name": "off", "parameters": {"properties": {}, "required": None}})
    tools = [{"type": "namespace", "name": "home", "description": "Home devices", "tools": members}]
    fields = {"model": "tiny", "tools": tools, "extra_body": {"structured_outputs": {"whitespace": "spaced"}}}
    (call,) = served.client.responses.create(
        **fields, input="a", tool_choice={"type": "function", "name": "dim"}
    ).output
    assert (call.namespace, call.name, call.arguments) == ("home", "dim", '{"level": 3}')
    with pytest.raises(openai.BadRequestError, match=r"tools\.1\.type: tools of type 'file_search'"):
        served.client.responses.create(model="tiny", input="a", tools=[*tools, {"type": "file_search"}])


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
