"""Tool calls in a chat, through the `openai` SDK."""

import json

import lark
import openai
import pytest

from tests.compiler_service.frontends.guidance_sources import USUAL
from tests.decode_service.api.dialects.asking import (
    BRACE,
    BREAK,
    CALL,
    HELLO,
    LIGHT,
    NOTE,
    SUM,
    SUMS,
    TOKENIZER,
    A,
    Light,
    calls_of,
    chat,
    function,
    post,
    streamed,
    with_item,
)
from tests.support.guidance_judge import Judge
from tests.support.models import END
from tests.support.schemas import is_valid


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
