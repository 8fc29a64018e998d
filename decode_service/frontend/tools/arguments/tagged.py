r"""Reads arguments that have an element each, such as <parameter=city>\nLima\n</parameter>, and rewrites them as JSON.

A value streams as soon as its type is plain. One that could be either a string or a literal waits for its closing tag
or, if its type hangs on the other arguments, for the last of those.
"""

from collections.abc import Generator, Iterator
from typing import NamedTuple

from decode_service.frontend.tools.arguments.reader import LiteralArguments, as_string
from decode_service.frontend.tools.arguments.types import ArgumentTypes, Readings
from decode_service.frontend.tools.marked import marked_text
from guiderail_shared.grammar.syntax import ArgumentSyntax


class _Head(NamedTuple):
    """All of an element before its value."""

    key: bytes  # As a JSON string.
    end: int
    is_string: bool  # Whether it says that a string follows, in a syntax where it can.


class TaggedArguments(LiteralArguments):
    """Arguments in the style "tags". If the syntax hides types and there are no `types`, all are strings."""

    def __init__(self, syntax: ArgumentSyntax, types: ArgumentTypes | None) -> None:
        super().__init__(syntax)
        self._types, self._padding = types, syntax.padding.encode()
        self._before_key, self._after_key, self._before_string, self._before_other = (
            marked_text(text, syntax.tokens) for text in syntax.texts[:4]
        )
        self._chosen: dict[bytes, bytes] = {}  # The JSON of the values that have been looked ahead at, by key.

    def _read(self) -> Iterator[None]:
        self._write(0, b"{")
        while head := (yield from self._head(self._at)):
            self._write(head.end - self._at, b"%s%s: " % (b", " * (len(self.json) > 1), head.key))
            if (yield from self._is_string(head)):
                self._write(0, b'"')
                yield from self._raw(self._padding)
            else:
                yield from self._value()
                self._write((yield from self._find(self._closer, self._at)) + len(self._closer) - self._at, b"")
        self._write((yield from self._after_blanks(self._at)) - self._at, b"}")

    def _head(self, start: int) -> Generator[None, None, _Head | None]:
        """Wait for the head of the next element. Return None if the arguments are over."""
        start = yield from self._after_blanks(start)
        if not (yield from self._has(self._before_key, start)):
            return None
        start += len(self._before_key)
        end = yield from self._find(self._after_key, start)
        key, end = as_string(self._source[start:end]), end + len(self._after_key)
        if self._syntax.has_value_tag:
            end = yield from self._after_blanks(end)
        is_string = yield from self._has(self._before_string + self._padding, end)
        before = (self._before_string if is_string else self._before_other) + self._padding
        yield from self._has(before, end)
        return _Head(key, end + len(before), is_string)

    def _has(self, text: bytes, start: int) -> Generator[None, None, bool]:
        """Wait until it is plain whether a text stands at an offset, and tell."""
        while len(self._source) < start + len(text) and text.startswith(self._source[start:]):
            yield
        return self._source.startswith(text, start)

    def _is_string(self, head: _Head) -> Generator[None, None, bool]:
        if not (types := self._types):
            return head.is_string
        yield from self._wait_for(1)
        may_be_string, may_be_literal = types.kinds(head.key, self._source[head.end])
        if not (may_be_string and may_be_literal):
            return may_be_string
        if head.key not in self._chosen:
            self._chosen = types.choose((yield from self._members() if types.is_union else self._member(head)))
        return self._chosen[head.key][:1] == b'"'

    def _member(self, head: _Head) -> Generator[None, None, Readings]:
        """Wait for one value, and return the JSON that it may stand for, best first."""
        text = bytes(self._source[head.end : (yield from self._find(self._closer, head.end))])
        literal, string = LiteralArguments(self._syntax), as_string(text.removesuffix(self._padding))
        rest = None if text[:1] in b"\"' \t\n\r" else literal.feed(text + b" ")
        return {head.key: [bytes(literal.json), string] if rest and rest.isspace() else [string]}

    def _members(self) -> Generator[None, None, Readings]:
        """Wait for all of the values, and return the JSON that each may stand for."""
        readings, start = Readings(), 0
        while head := (yield from self._head(start)):
            readings |= yield from self._member(head)
            start = self._source.find(self._closer, head.end) + len(self._closer)
        return readings
