"""Finds a JSON reply's values as they end, those that closing touched, and those that broke a relaxed constraint."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from guiderail_shared.grammar.snapshot import RelaxedCheck, Snapshot
from guiderail_shared.parser.earley import Parser
from guiderail_shared.unique_items.sets import ParseState, UniqueItems

_LEXEME = re.compile(rb'"(?:[^"\\]|\\.?)*+(?P<quote>")?|[][{}]|[\w.+-]+', re.DOTALL)
# Each pointer repeats those around it, so without these limits a report would grow with the square of the reply.
_MAX_DEPTH, _MAX_POINTER = 64, 1_024


class ValueSpan(NamedTuple):
    """A value's JSON Pointer, and its byte offsets in the text."""

    pointer: str
    start: int
    end: int


class JsonScanner:
    """Reads one well-formed value as it arrives. What follows the value is left alone.

    A value that lies too deep, or whose pointer is too long, gets no span. `unnamed` has the start and the end of the
    outermost of those.
    """

    def __init__(self) -> None:
        self.text = bytearray()
        self.member: str | None = None  # The root object's last key so far.
        self.unnamed: list[tuple[int, int]] = []
        self._at, self._is_in_string = 0, False
        # The pointer and start of each open container, and an array's next indexes.
        self._stack: list[tuple[str | None, int, Iterator[int] | None]] = []
        self._key: bytes | None = None

    def feed(self, data: bytes, *, is_last: bool = False) -> list[ValueSpan]:
        """Read more bytes, and return the values that they complete. The root is the last of all."""
        self.text += data
        if self._is_in_string and b'"' not in data:
            return []
        spans: list[ValueSpan] = []
        while (not spans or spans[-1].pointer) and (lexeme := _LEXEME.search(self.text, self._at)):
            first = lexeme[0][:1]
            self._is_in_string = first == b'"' and not lexeme["quote"]
            if self._is_in_string or (first not in b'"[]{}' and lexeme.end() == len(self.text) and not is_last):
                break
            self._at = lexeme.end()
            spans += self._read(bytes(lexeme[0]), lexeme.start())
        return spans

    def _read(self, lexeme: bytes, start: int) -> Iterator[ValueSpan]:
        if lexeme in (b"]", b"}"):
            yield from self._end(*self._stack.pop()[:2])
            return
        outer, _, indexes = self._stack[-1] if self._stack else ("", 0, None)
        if self._stack and not indexes and self._key is None:
            self._key = lexeme
            self.member = json.loads(lexeme) if len(self._stack) == 1 else self.member
            return
        key, self._key = self._key, None
        step = f"/{next(indexes)}" if indexes else _pointer_step(json.loads(key)) if key else ""
        is_near = len(self._stack) <= _MAX_DEPTH
        pointer = outer + step if outer is not None and is_near and len(outer + step) <= _MAX_POINTER else None
        if lexeme in (b"[", b"{"):
            self._stack.append((pointer, start, itertools.count() if lexeme == b"[" else None))
        else:
            yield from self._end(pointer, start)

    def _end(self, pointer: str | None, start: int) -> Iterator[ValueSpan]:
        if pointer is not None:
            yield ValueSpan(pointer, start, self._at)
        elif self._stack[-1][0] is not None:
            self.unnamed.append((start, self._at))


def leaves(text: bytes, start: int = 0) -> Iterator[tuple[ValueSpan, Any]]:
    """Yield each finished value that holds no other, of the JSON that begins at `start`, with its place in the text."""
    before = None
    for span in JsonScanner().feed(text[start:], is_last=True):
        if before is None or before.end <= span.start:
            data = text[start + span.start : start + span.end]
            # One that lies too deep to have members with pointers is no option either, and need not be read.
            yield ValueSpan(span.pointer, start + span.start, start + span.end), () if data[0] in b"[{" else _read(data)
        before = span


def _read(scalar: bytes) -> Any:
    try:
        return json.loads(scalar)
    except ValueError:  # It was cut, or has more digits than Python reads.
        return ()


def closed_fields(text: bytes, closed_at: int) -> list[str]:
    """Return the pointers of the values that were open when closing began at `closed_at`, or that came after.

    A number is open until something follows it. A root object always is, and so is left out.
    """
    spans = JsonScanner().feed(text, is_last=True)
    spans = [span for span in spans if span.end + text[span.end - 1 : span.end].isdigit() > closed_at]
    return [span.pointer for span in sorted(spans, key=lambda span: span.start) if span.pointer or text[:1] != b"{"]


def violations(text: bytes, checks: Sequence[RelaxedCheck]) -> list[dict[str, str]]:
    """List the relaxed constraints that a reply's fields break. Blocks.

    In a text that was cut, only the fields that it finished are checked.
    """
    values = {span.pointer: text[span.start : span.end] for span in JsonScanner().feed(text)}
    return [
        {"field": pointer, "keyword": check.keyword, "schema": f"#{check.place}"}
        for check in checks
        if (pointer := _pointer_step(check.field)) in values and not _satisfies(check, values[pointer])
    ]


def _satisfies(check: RelaxedCheck, value: bytes) -> bool:
    if value.startswith(b'"'):  # A constant has this one spelling.
        value = json.dumps(json.loads(value), ensure_ascii=False).encode(errors="backslashreplace")
    parser = Parser(Snapshot.from_bytes(check.snapshot).rules)
    return UniqueItems(parser).read(ParseState((row := parser.start()).threads, row), value).row.complete


def _pointer_step(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")
