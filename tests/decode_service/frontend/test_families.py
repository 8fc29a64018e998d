"""Each family's format: found in its template, allowed as its models write it, read back, and written as history."""

import json
from random import Random

import pytest

from benchmarks import tool_formats
from benchmarks.local_frontend import LocalFrontend, read, tokenizer_for
from decode_service.frontend.errors import RequestError
from decode_service.frontend.prompts.chat_template import TemplateOptions
from decode_service.frontend.tools.families import KNOWN
from tests.support.call_templates import FAMILIES, HELLO, frontend_of, offering, written
from tests.support.matching import takes
from tests.support.scripts import closed

COUNT = closed(n="integer")
ONE = [("f", {"n": 1})]


def reading(frontend, text, fields):
    """The text and the calls that a reply is read as, or None if the grammar does not allow it."""
    builder, tokens = frontend.prepare(fields), frontend.encode(text)
    if not takes(frontend.matcher(builder), *tokens, min(frontend.vocabulary.stop_tokens)):
        return None
    choice = read(builder, tokens)
    assert not choice.details["dropped_calls"]
    return choice.text, [(call.name, json.loads(call.arguments)) for call in choice.calls]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_template_shows_its_format_and_its_own_calls_are_read_back(name):
    frontend = frontend_of(name)
    assert (frontend.template.call_format.name, frontend.template.warnings) == (name, [])
    calls = tool_formats.CALLS[:1] if name == "openai" else tool_formats.CALLS
    assert tool_formats.replay(frontend, calls) == ("not rendered" if name == "granite" else "read back", "")
    assert tool_formats.check_history(frontend) == ("history", "")


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_walks_under_the_mask_give_valid_arguments(name):
    random = Random(name)
    walks = (tool_formats.walk_outcomes(frontend_of(name), tool_formats.SCHEMA, random) for _ in range(20))
    assert {outcome for walk in walks for outcome in walk} - {("unfinished", "")} == {("valid", "")}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("llama3_json", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"n": 1}}', ("", ONE)),
        ("llama3_json", '{\n  "type": "function",\n  "name": "f",\n  "parameters": {\n    "n": 1\n  }\n}', ("", ONE)),
        ("llama3_json", '{"name":"f","parameters":{"n":1}}\n{"name": "f", "parameters": {"n": 1}}', ("", ONE * 2)),
        ("llama3_json", '{"type": "dog", "names": 1}', ('{"type": "dog", "names": 1}', [])),
        ("llama3_json", '{\n  "name": "fred"\n}', ('{\n  "name": "fred"\n}', [])),
        ("llama3_json", '{"name": "fred"}', None),
        ("llama3_json", '{\n"name": "f", "parameters": {"n": "1"}}', None),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"n": 1}[TOOL_CALLS]f[ARGS]{"n": 1}', ("", ONE * 2)),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]a1[ARGS]{"n": 1}', None),
        ("openai", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1}', ("", ONE)),
        ("openai", "<|channel|>final<|message|>Hi, to=functions.f ", ("Hi, to=functions.f ", [])),
        (
            "openai",
            "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.f<|message|>{"n": 1}',
            ("One moment.", ONE),
        ),
        ("openai", "Hi", None),
        ("pythonic", "[f(n=1),f( n= 1 )]", ("", ONE * 2)),
        ("pythonic", "[1] is a list, as is [f(n=1)]", ("[1] is a list, as is [f(n=1)]", [])),
        ("pythonic", "[f(n='1')]", None),
        ("qwen3_coder", "Sure.\n\n" + written("qwen3_coder", {"n": 1}) + "\n", ("Sure.", ONE)),
        ("deepseek_v32", "a < b\n\n" + written("deepseek_v32", {"n": 1}), ("a < b", ONE)),
        ("kimi_k2", written("kimi_k2", {"n": 1}).replace(":0", ":17"), ("", ONE)),
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {"n": 1}}]', ("", ONE)),
    ],
)
def test_the_spellings_that_models_use_are_allowed_and_others_are_not(name, text, expected):
    assert reading(frontend_of(name), text, offering(COUNT)) == expected


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "pythonic"])
def test_with_a_response_format_a_reply_is_calls_or_an_answer(name):
    frontend, fields = frontend_of(name), offering(COUNT, json_schema=closed(name="string"))
    call_format, answer = frontend.template.call_format, '{"name": "f"}'
    header = call_format.channels.answer if call_format.channels else ""
    assert reading(frontend, header + answer, fields) == (answer, [])
    assert reading(frontend, call_format.prefix + written(name, {"n": 1}), fields) == ("", ONE)
    assert reading(frontend, header + "Hi", fields) is None


@pytest.mark.parametrize("name", sorted({one.name for one in KNOWN} - {"openai"}))
def test_a_flag_overrides_the_template_and_the_model_is_told_of_that_format(name):
    frontend = frontend_of("glm47" if name == "kimi_k2" else "kimi_k2", name)
    call = frontend.template.call_format.write([{"name": "f", "arguments": {"n": 1}}])
    turns = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"n": 1}'}}]}]
    prompt = frontend.prompt(offering(COUNT, messages=HELLO + turns))
    assert frontend.template.formats["tool_call_parser"] == name
    assert "To use one, write:" in prompt and f"assistant: {call}<turn>" in prompt
    assert reading(frontend, call, offering(COUNT)) == ("", ONE)


def test_a_format_or_a_name_that_is_not_known_is_warned_of():
    def template_of(source, *names):
        return LocalFrontend(tokenizer_for(source, []), options=TemplateOptions({}, *names)).template

    plain, own = "{{ messages[0].content }}", "{{ tools }}{{ messages[-1].tool_calls | map('list') | list }}"
    assert (template_of(plain).call_format.name, template_of(plain).warnings) == ("fallback", [])
    assert template_of(own).call_format.name == "fallback" and "of its own" in template_of(own).warnings[0]
    first, second = template_of(FAMILIES["glm47"].template, "glm9", "qwen3").warnings
    assert "--tool-call-parser glm9" in first and "--reasoning-parser qwen3" in second


def test_a_schema_that_a_template_cannot_show_is_written_as_text():
    shown = "{% for key in tools[0].function.parameters.properties.keys() %}{{ key }}{% endfor %}"
    source = FAMILIES["glm47"].template.replace("{{ tools | tojson }}", "{{ tools[0].function.description }}" + shown)
    frontend, nested = (
        LocalFrontend(tokenizer_for(source, [])),
        closed(a={"$ref": "#/$defs/A"}) | {"$defs": {"A": COUNT}},
    )
    assert frontend.prompt(offering(COUNT)).startswith("tools: n<turn>user")
    assert frontend.prompt(offering({"type": "object"})).startswith("system: You can use these tools:")
    assert frontend.prompt(offering(nested)).startswith("tools: a<turn>system: The full schema")
    assert frontend_of("glm47").prompt(offering(nested)).count("$defs") == 2


def conversation(**fields):
    calls = [{"id": f"call_{name}", "function": {"name": name, "arguments": "{}"}} for name in "fg"]
    results = [{"role": "tool", "tool_call_id": f"call_{name}", "content": name * 3} for name in "gf"]
    return {"messages": [*HELLO, {"role": "assistant", "tool_calls": calls, **fields}, *results]}


@pytest.mark.parametrize(("arguments", "kept"), [('{"n": "cu', {"arguments": '{"n": "cu'}), ("null", {})])
def test_earlier_arguments_that_are_no_object_reach_the_prompt(arguments, kept):
    turn = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    assert written("glm47", kept) in frontend_of("glm47").prompt({"messages": [*HELLO, turn]})


def test_a_result_reaches_the_prompt_under_its_old_role_and_without_its_call():
    frontend, result = frontend_of("gemma4"), {"role": "function", "content": "Rain"}
    assert "tool: Rain" in frontend.prompt({"messages": [*conversation()["messages"][:2], result]})
    assert "user: <tool_response>\nRain" in frontend.prompt({"messages": [*HELLO, result]})


def test_the_models_turn_is_opened_after_results_where_the_template_does_not():
    source = FAMILIES["gemma4"].template.replace("if add_gen", "if messages[-1].role != 'tool' and add_gen")
    frontend = LocalFrontend(tokenizer_for(source, []))
    assert frontend.prompt(conversation(content="One moment.")).endswith("fff<turn>assistant: ")
    assert frontend.prompt(conversation() | {"add_generation_prompt": False}).endswith("fff<turn>")


def test_a_distill_without_deepseeks_tokens_gets_results_in_a_users_turn():
    distill = LocalFrontend(tokenizer_for(FAMILIES["deepseek_v3"].template, []))
    assert "user: <tool_response>\nggg" in distill.prompt(conversation())
    assert "<tool_response>" not in frontend_of("deepseek_v3").prompt(conversation())


def test_kimi_is_shown_the_ids_that_it_writes():
    prompt = frontend_of("kimi_k2").prompt(conversation())
    assert "<|tool_call_begin|>functions.g:1<" in prompt
    assert prompt.endswith("tool: (functions.g:1) ggg<turn>tool: (functions.f:0) fff<turn>assistant: ")


def test_in_harmony_each_result_follows_its_own_call_and_the_thought_comes_once():
    prompt = frontend_of("openai").prompt(conversation(reasoning="Hm."))
    assert prompt.count("analysis<|message|>Hm.") == 1
    assert all(f"<|call|><|start|>functions.{name} to=assistant<|message|>{name * 3}" in prompt for name in "fg")
    with pytest.raises(RequestError, match="message that has begun"):
        frontend_of("openai").prepare(offering(COUNT, continue_final_message=True))


@pytest.mark.parametrize(
    ("name", "fields", "ending"),
    [
        ("glm45", {}, "assistant: \n"),
        ("deepseek_v31", {"reasoning_effort": "high"}, "assistant: <think>"),
        ("deepseek_v31", {"reasoning_effort": "none"}, "assistant: "),
        ("openai", {}, "<|start|>assistant<|channel|>analysis<|message|>"),
        ("openai", {"reasoning_effort": "none"}, "<|start|>assistant<|channel|>final<|message|>"),
        ("openai", offering(COUNT, reasoning_effort="none"), "<|start|>assistant"),
        ("openai", {"structured_outputs": {"guidance": 'start: <|channel|> "final"'}}, "<|start|>assistant"),
        ("openai", {"add_generation_prompt": False}, "Hello<|end|>"),
    ],
)
def test_a_prompt_ends_where_the_thought_or_the_answer_begins(name, fields, ending):
    assert frontend_of(name).prompt({"messages": HELLO} | fields).endswith(ending)


def test_a_flag_chooses_the_marks_of_reasoning_or_none():
    names = {flag: frontend_of("gemma4", "", flag).template.formats["reasoning_parser"] for flag in ("", "none")}
    assert names == {"": "gemma4", "none": "none"}
    tokenizer = tokenizer_for(FAMILIES["qwen3_coder"].template, ["[THINK]", "[/THINK]"], ["<think>", "</think>"])
    for flag, start in (("", "<think>"), ("deepseek_r1", "<think>"), ("mistral", "[THINK]")):
        frontend = LocalFrontend(tokenizer, options=TemplateOptions(reasoning_parser=flag))
        assert [frontend.prepare({"messages": HELLO}).engine_request.reasoning.start] == frontend.encode(start)


def test_a_reply_that_is_cut_within_its_marker_shows_no_special_token():
    frontend = frontend_of("deepseek_v32")
    tokens = frontend.encode("Hi " + written("deepseek_v32", {"n": 1}))[:7]
    assert read(frontend.prepare(offering(COUNT, on_budget="cut")), tokens).text == "Hi <"
