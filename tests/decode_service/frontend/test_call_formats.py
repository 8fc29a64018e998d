"""From a template to a frame, and from the frame's replies back to calls, with no server between them."""

import copy
import json
import re
from functools import cache
from itertools import pairwise
from random import Random

import pytest

from compiler_service import GrammarError, compile_grammar
from compiler_service.compile.frames import join_frame
from decode_service.frontend.constraints.output_constraints import CompiledTools, OutputConstraints
from decode_service.frontend.output.choice import ChoiceDelta
from decode_service.frontend.prompts.chat_template import ChatTemplate
from decode_service.frontend.request.bodies import ChatBody
from decode_service.frontend.request.tools import ToolPolicy
from decode_service.frontend.tools.call_parser import ToolCallParser
from decode_service.frontend.tools.frames import build_frame
from decode_service.frontend.tools.marked import marked_token
from decode_service.frontend.tools.spellings import usual
from guiderail_shared.grammar.frame import Reads
from shared import Matcher, Vocabulary
from tests.support.matching import allowed, takes
from tests.support.models import END, TURN
from tests.support.schemas import is_valid
from tests.support.templates import TEMPLATES, tokenizer_with

ADD = {"type": "object", "properties": {"n": {"type": "integer"}, "s": {"type": "string", "maxLength": 4}}}
QUOTE = r'(say "[a-c]{1,3}"\n|\\é\x01)+'
ANSWER = {"type": "object", "properties": {"name": {"enum": ["add", "x"]}}, "required": ["name"]}
ARGUMENTS = {"add": (Reads.PART, "add"), "add.more": (Reads.PART, "add"), "quote": (Reads.QUOTED, "quote")}
OPTIONS = {"whitespace": "spaced", "extra_keys": "declared"}


@cache
def model(name):
    tokenizer = tokenizer_with(name)
    vocabulary = Vocabulary.from_tokenizer(tokenizer, [TURN])
    return tokenizer, vocabulary, ChatTemplate(tokenizer, vocabulary)


def linked(name, *, is_required=False, is_parallel=True, answer=None):
    _, vocabulary, template = model(name)
    call_format = template.call_format.with_marker(vocabulary) if answer else template.call_format
    parts = {"add": compile_grammar(ADD, **OPTIONS), "quote": compile_grammar(QUOTE, "regex"), "answer": answer}
    policy = ToolPolicy(tuple(ARGUMENTS), is_required, is_parallel)
    return call_format, join_frame(build_frame(call_format, policy, ARGUMENTS, answer and "answer"), parts)


def read(call_format, pieces, *, closed_at=None, **options):
    parser, output, text = (
        ToolCallParser(call_format, dict.fromkeys(ARGUMENTS), {"quote"}, **options),
        ChoiceDelta(0),
        b"",
    )
    for index, piece in enumerate([*pieces, b""]):
        said, calls = parser.push(piece, is_closing=closed_at is not None and index >= closed_at, is_last=not piece)
        text += said
        output.add_calls(calls)
    return text.decode(), [(call.name, call.arguments) for call in output.calls], parser.closed_fields


def turn(name, calls):
    """The tokens of the assistant's turn, as the template itself writes it."""
    tokenizer, _, template = model(name)
    made = [{"id": f"c{n}", "function": {"name": "add", "arguments": json.dumps(one)}} for n, one in enumerate(calls)]
    body = ChatBody.of({"messages": [{"role": "assistant", "tool_calls": made}], "add_generation_prompt": False})
    text = re.sub(r', "id": "\w{9}"', "", template.render(body, OutputConstraints())).replace("<turn>assistant: ", "; ")
    return tokenizer.encode(text.removeprefix("assistant: ").removesuffix("<turn>"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_frame_takes_calls_as_the_template_writes_them(name):
    _, vocabulary, template = model(name)
    assert template.call_format.template.writes_calls == (name != "none")
    calls = [{"n": 1}, {"n": -2, "s": "}\n"}]
    for is_required in (False, True):
        call_format, snapshot = linked(name, is_required=is_required)
        assert takes(Matcher(snapshot, vocabulary), *turn(name, calls), END)
        assert not takes(Matcher(snapshot, vocabulary), *turn(name, [{"n": "1"}]))
    assert not takes(Matcher(linked(name, is_parallel=False)[1], vocabulary), *turn(name, calls))
    pieces = [marked_token(token, vocabulary) for token in turn(name, calls)]
    found = read(call_format, pieces, follows_text=False, keeps_closed=False)
    assert found == ("", [("add", json.dumps(one)) for one in calls], [])


def walked(snapshot, vocabulary, random, start=()):
    matcher, tokens = Matcher(snapshot, vocabulary), []
    hurried = {token for token, text in enumerate(vocabulary.tokens) if text in (b"", b'"', b"}", b"<tool_call>")}
    for token in start:
        if takes(matcher, token):
            matcher.accept(token)
            tokens.append(token)
    while True:
        options = allowed(copy.copy(matcher))
        token = random.choice(sorted(options & hurried if options & hurried and random.random() < 0.3 else options))
        if token in vocabulary.stop_tokens:
            return tokens
        matcher.accept(token)
        tokens.append(token)


@pytest.mark.parametrize("has_answer", [False, True])
@pytest.mark.parametrize("name", TEMPLATES)
def test_every_reply_is_valid_and_reads_the_same_however_it_is_split(name, has_answer):
    (tokenizer, vocabulary, _), random, kinds = model(name), Random(name), set()
    call_format, snapshot = linked(name, answer=compile_grammar(ANSWER, **OPTIONS) if has_answer else None)
    follows_text = bool(call_format.marker) and not has_answer
    for _ in range(60):
        start = tokenizer.encode(usual(call_format.openings[0]))[: random.choice([0, 0, 1, 3, 99])]
        data = b"".join(marked_token(token, vocabulary) for token in walked(snapshot, vocabulary, random, start))
        text, calls, _ = output = read(call_format, [data][: len(data)], follows_text=follows_text, keeps_closed=False)
        for keeps_closed in (False, True):
            cuts = sorted({0, *random.choices(range(len(data) + 1), k=random.choice([2, 999])), len(data)})
            pieces = [data[low:high] for low, high in pairwise(cuts)]
            assert read(call_format, pieces, follows_text=follows_text, keeps_closed=keeps_closed) == output
        for tool, arguments in calls:
            assert re.fullmatch(QUOTE, arguments) if tool == "quote" else is_valid(ADD, arguments)
        assert calls or text.encode() == data
        assert not has_answer or (not text if calls else is_valid(ANSWER, text))
        kinds |= {tool for tool, _ in calls} or {"text"}
    assert kinds == {"text", *ARGUMENTS}


def test_a_call_that_closing_touched_is_left_out_or_else_reported():
    call_format, _ = linked("hermes")
    first, second = (call_format.write([{"name": "add", "arguments": {"n": n, "s": "ab"}}]).encode() for n in (1, 2))
    pieces, calls = (
        [b"Hm. \n", first, b"\n", *second.partition(b'b"}')],
        [("add", f'{{"n": {n}, "s": "ab"}}') for n in (1, 2)],
    )
    dropped = read(call_format, pieces, closed_at=4, follows_text=True, keeps_closed=False)
    assert dropped == ("Hm.", calls[:1], [])
    kept = read(call_format, pieces, closed_at=4, follows_text=True, keeps_closed=True)
    assert kept == ("Hm.", calls, ["/tool_calls/1/s"])
    untouched = read(call_format, pieces, closed_at=5, follows_text=True, keeps_closed=False)
    assert untouched == ("Hm.", calls, [])


def test_an_answer_that_could_pass_for_a_call_is_refused():
    with pytest.raises(GrammarError, match="starts with <tool_call>"):
        linked("hermes", answer=compile_grammar(".*", "regex"))


def test_a_template_without_tools_is_told_of_them_and_of_their_results_in_text():
    template, function = model("none")[2], {"name": "add", "description": "Adds.", "parameters": ADD}
    call = {"id": "1", "function": {"name": "add", "arguments": '{"n": 1}'}}
    messages = [{"role": "assistant", "tool_calls": [call]}, *({"role": "tool", "content": text} for text in "ab")]
    tools = CompiledTools(template.call_format, ToolPolicy(("add",), False, True), [function], frozenset(), (), {}, {})
    system, *turns = template.render(ChatBody.of({"messages": messages}), OutputConstraints(tools=tools)).split(
        "<turn>"
    )
    assert system.startswith("system: ") and json.dumps(function) in system
    assert turns == [
        'assistant: <tool_call>\n{"name": "add", "arguments": {"n": 1}}\n</tool_call>',
        "user: <tool_response>\na\n</tool_response>\n<tool_response>\nb\n</tool_response>",
        "assistant: ",
    ]
