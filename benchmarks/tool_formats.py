"""Holds the formats of tool calls to real chat templates, and fails on a call that is banned, misread or invalid.

python -m benchmarks.tool_formats llama.cpp/models/templates trl/chat_templates

Each template is tried with a tokenizer of single bytes, twice: with its tags as special tokens, and as plain text.
"""

# ruff: noqa: RUF001  # DeepSeek writes its tokens with full-width bars.

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from pathlib import Path
from random import Random
from typing import Annotated, Any

import numpy as np
import typer
from jinja2 import TemplateError

from benchmarks.judge import verdict
from benchmarks.local_frontend import LocalFrontend, read, tokenizer_for
from decode_service.frontend.errors import RequestError
from decode_service.frontend.tools.spellings import as_regex
from guiderail_shared import BannedTokenError, Matcher, Vocabulary

SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 2, "maxLength": 24},
        "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
        "unit": {"type": "string", "enum": ["°C", "true", "2"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 14},
        "exact": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "hours": {"type": "array", "items": {"type": "number"}, "maxItems": 3},
        "near": {
            "type": "object",
            "properties": {"name": {"type": "string"}, "open": {"type": "boolean"}},
            "required": ["name"],
            "additionalProperties": False,
        },
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
CALLS: list[dict[str, Any]] = [
    {"city": "São Paulo", "zip": "01310", "unit": "2", "days": 3, "exact": True, "hours": [6, 18.5]},
    {"days": 14, "city": "12", "note": "a < b, {c: [d]}", "near": {"name": "null", "open": False}},
]
_TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "The weather.", "parameters": SCHEMA}}]
_QUESTION = {"role": "user", "content": "What is the weather?"}
_TAG = re.compile(r"<\|[^<>\s]{1,40}>|<[a-z_]+\|>|<｜[^<>｜\s]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|</?(?:seed:)?think>")
_TEXT_TAG = re.compile(r"</?(?:seed:|minimax:)?(?:tool_call|arg_key|arg_value|function_calls)>")
_STOPS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|call|>", "<SPECIAL_12>", "</s>")
_FAILURES = ("banned", "misread", "invalid", "dead end", "no prompt")
_STEPS = 3_000


def frontends(source: str) -> Iterator[LocalFrontend]:
    """Yield a front end for which a template's tags are special tokens, and one for which they are text."""
    stops = [stop for stop in _STOPS if stop in source]
    tags = sorted({*_TAG.findall(source), *_TEXT_TAG.findall(source)} - {*stops})
    yield LocalFrontend(tokenizer_for(source, [*stops, *tags]), stops)
    yield LocalFrontend(tokenizer_for(source, stops, tags), stops)


def rendered_calls(frontend: LocalFrontend, calls: list[dict[str, Any]]) -> str | None:
    """Return what the template itself writes from the first call on, or None if it writes none."""
    opening = re.compile("|".join(f"{as_regex(one)}forecast" for one in frontend.template.call_format.openings))
    id_form = frontend.template.call_format.call_id or "abcdefgh{number}"
    for content, arguments in product(("", None), (calls, [json.dumps(one, ensure_ascii=False) for one in calls])):
        functions = [{"name": "forecast", "arguments": one} for one in arguments]
        made = [
            {"id": id_form.format(name="forecast", number=n), "type": "function", "function": one}
            for n, one in enumerate(functions)
        ]
        with suppress(TemplateError, TypeError, ValueError):
            messages = [_QUESTION, {"role": "assistant", "content": content, "tool_calls": made}]
            text = frontend.tokenizer.apply_chat_template(messages, tools=_TOOLS, tokenize=False)
            if found := opening.search(text, text.index(_QUESTION["content"])):
                return str(text[found.start() :])
    return None


def replay(frontend: LocalFrontend, calls: list[dict[str, Any]]) -> tuple[str, str]:
    """Check that the template's own calls are allowed token by token, and are read back as they were."""
    if (text := rendered_calls(frontend, calls)) is None:
        return "not rendered", ""
    builder = frontend.prepare({"messages": [_QUESTION], "tools": _TOOLS})
    matcher, tokens, whole = frontend.matcher(builder), frontend.encode(text), 0
    with suppress(BannedTokenError):  # Whatever ends the turn is no part of the calls.
        for taken, token in enumerate(tokens, 1):
            if token in frontend.vocabulary.stop_tokens:
                break
            matcher.accept(token)
            whole = taken if frontend.vocabulary.stop_tokens & set(_allowed(matcher)) else whole
    choice = read(builder, tokens[:whole])
    if len(choice.calls) < len(calls):
        return "banned", text
    is_right = [(call.name, json.loads(call.arguments)) for call in choice.calls] == [("forecast", c) for c in calls]
    return ("read back", "") if is_right and not choice.text else ("misread", text)


def check_history(frontend: LocalFrontend) -> tuple[str, str]:
    """Check that the tools, a call and its result all reach the next prompt."""
    call = {"id": "call_1", "function": {"name": "forecast", "arguments": json.dumps(CALLS[0])}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "call_1", "content": "Rain"}]
    try:
        prompt = frontend.prompt({"messages": [_QUESTION, *turns], "tools": _TOOLS})
    except RequestError as error:
        return "no prompt", str(error)
    is_whole = all(text in prompt for text in ("The weather.", "01310", "Rain"))
    return ("history", "") if is_whole else ("no prompt", prompt)


def walk(matcher: Matcher, vocabulary: Vocabulary, random: Random, steps: int = _STEPS) -> list[int] | None:
    """Return the tokens of one walk under the mask, or None if it ran too long. Raises `LookupError` at a dead end.

    It often takes a piece of what ends a value, to tempt the grammar and the reader with half a closing tag.
    """
    enders = [
        "</parameter>",
        "</arg_value>",
        "</｜DSML｜parameter>",
        '<|"|>',
        "\n</",
        '"',
        "'",
        "]",
        "}",
        ")",
        "None",
        "12",
    ]
    ids = {text: token for token, text in enumerate(vocabulary.tokens)}
    tokens, wanted, patience = list[int](), b"", random.choice((30, 100, 400))
    for step in range(steps):
        if not (options := _allowed(matcher)):
            raise LookupError(f"nothing may follow {b''.join(vocabulary.tokens[token] for token in tokens)!r}")
        if ids.get(wanted[:1]) not in options or not wanted:
            fitting = [text for text in enders if ids[text.encode()[:1]] in options]
            is_hurried = fitting and random.random() < min(0.1 + step / patience, 0.7)
            wanted = random.choice(fitting).encode()[: random.choice((3, 11, 99, 99, 99))] if is_hurried else b""
        special = [token for token in options if not vocabulary.tokens[token]]
        visible = [token for token in options if b"!" <= vocabulary.tokens[token] <= b"~"]
        if special and random.random() < 0.3:
            token, wanted = random.choice(special), b""
        elif wanted:
            token, wanted = ids[wanted[:1]], wanted[1:]
        else:
            token = random.choice(visible if visible and random.random() < 0.8 else options)
        if token in vocabulary.stop_tokens:
            return tokens
        matcher.accept(token)
        tokens.append(token)
    return None


def walk_outcomes(frontend: LocalFrontend, schema: Any, random: Random, **fields: Any) -> Iterator[tuple[str, str]]:
    """Walk through one reply that must call a tool, and judge each of its calls."""
    tools = [{"type": "function", "function": {"name": "forecast", "parameters": schema}}]
    builder = frontend.prepare({"messages": [_QUESTION], "tools": tools, "tool_choice": "required", **fields})
    try:
        tokens = walk(frontend.matcher(builder), frontend.vocabulary, random)
    except LookupError as error:
        yield "dead end", str(error)
        return
    if tokens is None:
        yield "unfinished", ""
        return
    choice = read(builder, tokens)
    if choice.text or choice.details["dropped_calls"] or not choice.calls:
        yield "misread", frontend.tokenizer.decode(tokens)
    for outcome, details in (verdict(schema, call.arguments) for call in choice.calls):
        yield outcome, details and f"{details} from {frontend.tokenizer.decode(tokens)}"


def _allowed(matcher: Matcher) -> list[int]:
    return list(np.unpackbits(matcher.mask().view(np.uint8), bitorder="little").nonzero()[0].tolist())


def _outcomes(frontend: LocalFrontend, random: Random, walks: int) -> Iterator[tuple[str, str]]:
    yield from (replay(frontend, [call]) for call in CALLS)
    support = frontend.template.call_format.template
    if support.joins_calls or not support.writes_calls:
        yield replay(frontend, CALLS)
    yield check_history(frontend)
    for _ in range(walks):
        yield from walk_outcomes(frontend, SCHEMA, random)


def main(
    folders: list[Path],
    walks: Annotated[int, typer.Option(help="For each template and tokenizer.")] = 5,
    seed: int = 0,
) -> None:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for path in (path for folder in folders for path in sorted(folder.glob("*.jinja"))):
        if path.stem.endswith("_training"):  # trl's copies, with marks for the loss.
            continue
        for number, frontend in enumerate(frontends(path.read_text())):
            name = frontend.template.call_format.name
            name += ", with a warning" * bool(frontend.template.warnings)
            counts[name]["templates"] += not number
            if not number:
                print(f"{path.name}: {name}; reasoning: {frontend.template.formats['reasoning_parser']}", flush=True)
            if name.startswith("fallback"):
                break
            for outcome, details in _outcomes(frontend, Random(f"{seed} {path.name} {number}"), walks):
                counts[name][outcome] += 1
                if details:
                    print(f"  {outcome}: {details[:600]!r}", flush=True)
    for name, own in sorted(counts.items()):
        print(f"{name}: {', '.join(f'{outcome} {count:,}' for outcome, count in own.items())}")
    sys.exit(any(own[outcome] for own in counts.values() for outcome in _FAILURES))


if __name__ == "__main__":
    typer.run(main)
