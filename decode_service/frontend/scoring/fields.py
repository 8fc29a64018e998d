"""Finds the values to be scored in a reply: where each stands in its bytes, and what else could stand there."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from decode_service.frontend.output.json_fields import ValueSpan, leaves
from decode_service.frontend.output.outline import Outline, typed
from decode_service.frontend.tools.call_parser import FinishedCall
from guiderail_shared.grammar.syntax import ArgumentSyntax

_as_json = partial(json.dumps, ensure_ascii=False)


class Field(NamedTuple):
    """A value in a reply's bytes. `options` has the text of each that could stand there, by its name."""

    span: ValueSpan
    options: Mapping[str, str]
    own: str | None = None  # The name of the option that it is.
    string: str | None = None  # The value with no case, if it is a string.
    is_bare: bool = False  # Whether it is a string whose span leaves out its quotes.


def names_of(options: Sequence[Any]) -> list[str]:
    """Name a string by itself, and any other value by its JSON. Beside true, "true" has all named by their JSON."""
    names = [one if isinstance(one, str) else _as_json(one) for one in options]
    return names if len(set(names)) == len(names) else list(map(_as_json, options))


def answer_fields(text: bytes, start: int, outline: str) -> Iterator[Field]:
    """Yield the leaves of the JSON that begins at `start`."""
    options = _Options(outline, _as_json)
    return (options.field(span, value) for span, value in leaves(text, start))


def call_fields(text: bytes, call: FinishedCall, syntax: ArgumentSyntax | None, outline: str) -> Iterator[Field]:
    """Yield the leaves of a call's arguments, in whichever syntax the reply has them."""
    offsets = range(call.start, call.end)
    is_python = syntax is not None and syntax.style == "python"
    by_case = {is_upper: _Options(outline, partial(_bare, is_python, is_upper)) for is_upper in (False, True)}
    plain = _Options(outline, _as_json)
    for (pointer, start, end), value in leaves(bytes(call.arguments.json)):
        is_bare = syntax is not None and isinstance(value, str)
        start, end = (
            call.start + bisect_left(offsets, one, key=call.json_offset) for one in (start + is_bare, end - is_bare)
        )
        start += 0 if is_bare else end - start - len(text[start:end].lstrip())
        options = by_case[is_python if is_bare else text[start : start + 1].isupper()] if syntax else plain
        field = options.field(ValueSpan(pointer, start, end), value)
        if syntax and not syntax.hides_types and options.are_mixed(pointer):  # What leads up to a value shows its type.
            field = field._replace(options={}, own=None)
        yield field._replace(span=ValueSpan(f"/tool_calls/{call.call}{pointer}", start, end), is_bare=is_bare)


class _Options:
    """Names and writes the options that a schema lists, once for all the values that have them."""

    def __init__(self, outline: str, write: Callable[[Any], str]) -> None:
        self._outline, self._write = Outline(outline), write
        self._written: dict[int, tuple[dict[Any, str], dict[str, str]]] = {}

    def are_mixed(self, pointer: str) -> bool:
        """Tell whether a value may be a string or something else."""
        return len({form["type"] == "string" for form in self._outline.alternatives(pointer)}) > 1

    def field(self, span: ValueSpan, value: Any) -> Field:
        if id(options := self._outline.options(span.pointer)) not in self._written:
            names = names_of(options)
            name_of = dict(zip(map(typed, options), names, strict=True))
            self._written[id(options)] = name_of, dict(zip(names, map(self._write, options), strict=True))
        name_of, texts = self._written[id(options)]
        return Field(span, texts, name_of.get(typed(value)), value.casefold() if isinstance(value, str) else None)


def _bare(has_escapes: bool, has_python_words: bool, value: Any) -> str:
    """Write a value as a syntax other than JSON has it, but a string with no quotes."""
    if isinstance(value, str):
        return _as_json(value)[1:-1] if has_escapes else value
    return repr(value) if has_python_words else _as_json(value)
