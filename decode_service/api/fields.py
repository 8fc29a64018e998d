"""Says which values of a JSON reply closing touched, and which relaxed constraints it broke."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shared.parser import Parser
from shared.reading import read_text
from shared.snapshot import Check, Snapshot

_LEXEME = re.compile(rb'"(?:[^"\\]|\\.?)*+"?|[][{}]|[^][{}\s,:"]+', re.DOTALL)


class Span(NamedTuple):
    pointer: str
    start: int
    end: int


def closed_fields(text: bytes, closed_at: int) -> list[str]:
    """The values that were open when closing began, or came after. A number is open until something follows it.

    A root object always is, and so is left out.
    """
    spans = (span for span in _spans(text) if span.end + text[span.end - 1 : span.end].isdigit() > closed_at)
    return [span.pointer for span in sorted(spans, key=lambda span: span.start) if span.pointer or text[:1] != b"{"]


def violations(text: bytes, checks: Sequence[Check]) -> list[dict[str, str]]:
    """Blocks. In a text that was cut, only the fields that it finished are checked."""
    values = {span.pointer: text[span.start : span.end] for span in _spans(text) if span.end < len(text)}
    return [
        {"field": pointer, "keyword": check.keyword, "schema": f"#{check.place}"}
        for check in checks
        if (pointer := _step(check.field)) in values and not _keeps(check, values[pointer])
    ]


def _keeps(check: Check, value: bytes) -> bool:
    if value.startswith(b'"'):  # A constant has this one spelling.
        value = json.dumps(json.loads(value), ensure_ascii=False).encode(errors="backslashreplace")
    parser = Parser(Snapshot.from_bytes(check.snapshot).rules)
    return read_text(parser, parser.start().threads, value)[1].complete


def _spans(text: bytes) -> Iterator[Span]:
    """Every value of a well-formed text, as it ends."""
    around: list[tuple[str, int, Iterator[int] | None]] = []  # Pointer, start, and for an array its next indexes.
    key = None
    for lexeme in _LEXEME.finditer(text):
        if lexeme[0] in (b"]", b"}"):
            yield Span(*around.pop()[:2], lexeme.end())
            continue
        outer, _, indexes = around[-1] if around else ("", 0, None)
        if around and not indexes and key is None:
            key = lexeme[0]
            continue
        pointer, key = outer + (f"/{next(indexes)}" if indexes else _step(json.loads(key)) if key else ""), None
        if lexeme[0] in (b"[", b"{"):
            around.append((pointer, lexeme.start(), itertools.count() if lexeme[0] == b"[" else None))
        else:
            yield Span(pointer, *lexeme.span())


def _step(key: str) -> str:
    return "/" + key.replace("~", "~0").replace("/", "~1")
