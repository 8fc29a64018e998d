"""Names the values of a JSON reply in which the schema overruled the model, and the keyword that did it.

The engine reports each *wish*: a token that the model wanted and the grammar banned. Where a wish diverges from the
reply, and how it goes on, says what the model was about to do. The schema's outline, which lists the keywords that
limit each value, then says which of them stood in its way.

    schema of the value   reply           wish             reported
    maxLength: 4          {"a": "Main"}   " street" at 11  /a, maxLength
    maximum: 99           {"a": 15}       "0" at 8         /a, maximum
    maxItems: 1           {"a": [1]}      "," at 8         /a, maxItems
    maximum: 99           {"a": 15}       " " at 8         nothing

A wish that concerns only layout, keys or quotation marks has overruled no value.
"""

import re
from bisect import bisect_right
from collections.abc import Container, Iterable, Sequence
from math import inf, nan
from typing import NamedTuple

from decode_service.frontend.output.json_fields import JsonScanner, ValueSpan
from decode_service.frontend.output.outline import Outline
from decode_service.frontend.request.parsing import Json

_TYPES = {b'"': "string", b"[": "array", b"{": "object", b"t": "boolean", b"f": "boolean", b"n": "null"}
_LISTED = ("const", "enum")
_NUMBER = re.compile(rb"-?[0-9]+(\.[0-9]+)?")
_ESCAPE = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\.")
_VALUE = re.compile(rb'(?P<string>")|(?P<number>[0-9]|-)|(?P<boolean>true|false)|(?P<null>null)|(?P<object>\{)')


class Wish(NamedTuple):
    """A banned token's text, and the offset in the reply at which it would have stood."""

    offset: int
    text: bytes

    def diverging_from(self, reply: bytes) -> "Wish":
        """Return the rest of the wish, from the first byte in which it differs from the reply."""
        offset, text = self
        same = next(end for end in range(len(text), -1, -1) if reply.startswith(text[:end], offset) or not end)
        return Wish(offset + same, text[same:])


def overruled_fields(text: bytes, wishes: Iterable[Wish], outline: str, start: int = 0) -> list[dict[str, str]]:
    """List the overruled values of the JSON that begins at `start`, in the order of the text. Blocks."""
    if not outline:
        return []
    document, found = _Document(text[start:], Outline(outline)), dict[str, str]()
    for offset, wanted in (wish.diverging_from(text) for wish in wishes):
        if offset >= start:
            pointer, keyword = document.blame(offset - start, wanted, found)
            found |= {pointer: keyword} if keyword and pointer not in found else {}
    return [{"field": pointer, "keyword": keyword} for pointer, keyword in found.items()]


class _Document:
    """A JSON reply's values with their positions, and its schema's outline."""

    def __init__(self, text: bytes, outline: Outline) -> None:
        self._text, self._outline = text, outline
        scanner = JsonScanner()
        self._spans = sorted(scanner.feed(text, is_last=True), key=lambda span: span.start)
        self._unnamed = scanner.unnamed
        self._by_pointer = {span.pointer: span for span in self._spans}
        self._members: dict[str, list[ValueSpan]] = {}
        for span in self._spans:
            if span.pointer:
                self._members.setdefault(span.pointer.rpartition("/")[0], []).append(span)

    def blame(self, offset: int, wanted: bytes, known: Container[str]) -> tuple[str, str]:
        """Return the pointer and the keyword to blame for a wish that diverges from the text at `offset`.

        The keyword is empty if none is to blame. A string whose pointer is `known` is not looked at again.
        """
        if (index := bisect_right(self._unnamed, (offset, inf))) and offset <= self._unnamed[index - 1][1]:
            return "", ""
        text, span = self._text, self._last_before(offset)
        if span and span.start < offset < span.end and self._type(span) == "string":
            return self._enclosing_enum(span) or (
                span.pointer,
                "" if span.pointer in known else self._in_string(span, offset, wanted),
            )
        if span and span.start < offset <= span.end + 1 and self._type(span) == "number":
            so_far = text[span.start : offset]
            if so_far.endswith(b",") and wanted[:1].isdigit():  # A separator of thousands was read as JSON's comma.
                return span.pointer, "" if text[offset : offset + 1].isdigit() else "type"
            goes_on = wanted[:1].isdigit() or (wanted in (b".", b"e", b"E") and so_far.lstrip(b"-").isdigit())
            if offset < span.end or (goes_on and offset == span.end):
                return self._enclosing_enum(span) or (span.pointer, self._in_number(span, so_far + wanted))
        # Anywhere else, only the next thing that is not whitespace counts.
        offset += len(text[offset : offset + 64]) - len(text[offset : offset + 64].lstrip())
        wanted, written, span = wanted.lstrip(), text[offset : offset + 1], self._last_before(offset)
        if not (span and wanted):
            return "", ""
        if (wanted[:1] == b"," and written in b"]}") or (wanted[:1] in b"]}" and wanted[:1] != written):
            return self._in_container(span, offset, wants_more=wanted[:1] == b",")
        if span.start != offset:
            return "", ""
        return self._enclosing_enum(span) or (span.pointer, self._at_start(span, wanted))

    def _at_start(self, span: ValueSpan, wanted: bytes) -> str:
        """Return the keyword to blame for a wish that would have begun this value differently."""
        actual, wanted_value = self._type(span), _VALUE.match(wanted)
        match actual, wanted_value and wanted_value.lastgroup:
            case "number", "number":
                return self._in_number(span, wanted)
            case "string", "string":
                return self._in_string(span, span.start + 1, wanted[1:])
            case "string", "number" | "boolean" if not self._text.startswith(wanted, span.start + 1):
                return self._first_keyword(span, *_LISTED)
            case "boolean", "boolean":
                return self._first_keyword(span, *_LISTED)
            case (_, "null") | ("number", "boolean") | ("boolean", "number"):
                return "type"
            case "string" | "number" | "boolean" | "null", "object" if span.pointer:
                return "type"
        return ""  # Quotes that were added or dropped, or a list around one value, leave it what it was.

    def _in_string(self, span: ValueSpan, offset: int, wanted: bytes) -> str:
        """Return the keyword to blame for a wish that would have continued or ended a string at `offset`."""
        written, more = self._text[offset : min(offset + len(wanted) + 1, span.end - 1)], wanted.partition(b'"')[0]
        is_escape = wanted in (b"\\", b"\\/") or wanted.startswith(b"\\u")
        if not (more or written) or (is_escape and (written[:1] == b"/" or not written[:1].isascii())):
            return ""
        keyword = "maxLength" if more else "minLength"
        for bound in (limits[keyword] for limits in self._alternatives(span) if keyword in limits):
            length = len(_ESCAPE.sub("_", (self._text[span.start + 1 : offset] + more).decode(errors="replace")))
            if length > bound if more else length < bound:
                return keyword
        if listed := self._first_keyword(span, *_LISTED):  # The same word in another case is the same answer.
            return "" if more and written.lower().startswith(more.lower()) else listed
        return self._first_keyword(span, "format", "pattern", "not") or self._unique_items(span)

    def _in_number(self, span: ValueSpan, wanted: bytes) -> str:
        """Return the keyword that ruled out the model's number, of which `wanted` is as much as is known.

        If that may go on, it is taken to have as many digits as the reply's number.
        """
        if wanted.lstrip(b"-").isdigit():
            wanted = wanted.ljust(len(self._text[span.start : span.end].partition(b".")[0]), b"0")
        found = _NUMBER.match(wanted)
        value = float(found[0]) if found else -inf  # A sign alone.
        for limits in self._alternatives(span):
            broken = {
                "maximum": value > limits.get("maximum", inf),
                "exclusiveMaximum": value >= limits.get("exclusiveMaximum", nan),
                "minimum": value < limits.get("minimum", -inf),
                "exclusiveMinimum": value <= limits.get("exclusiveMinimum", nan),
                "type": wanted.endswith((b".", b"e", b"E")) and "integer" in limits,
            }
            if keyword := next(filter(broken.get, broken), None):
                return keyword
        others = self._first_keyword(span, *_LISTED, "multipleOf", "not") or self._unique_items(span)
        return (
            others or self._first_keyword(span, "maximum", "exclusiveMaximum", "minimum", "exclusiveMinimum") or "type"
        )

    def _enclosing_enum(self, span: ValueSpan) -> tuple[str, str] | None:
        """Find the value around this one that an `enum` or a `const` gives whole. Return its pointer and keyword."""
        outer: ValueSpan | None = span
        while outer and not self._alternatives(outer):
            outer = self._parent(outer)
        keyword = self._first_keyword(outer, *_LISTED) if outer and outer is not span else ""
        return (outer.pointer, keyword) if outer and keyword else None

    def _in_container(self, span: ValueSpan | None, offset: int, *, wants_more: bool) -> tuple[str, str]:
        """Blame a wish to extend, or to end, the array or object that is open at `offset`."""
        while span and not span.start < offset < span.end:
            span = self._parent(span)
        if not span:
            return "", ""
        count = bisect_right(self._members.get(span.pointer, ()), offset, key=lambda member: member.end)
        noun = "Items" if self._type(span) == "array" else "Properties"
        for limits in self._alternatives(span):
            if wants_more and count >= limits.get(f"max{noun}", count + 1):
                return span.pointer, f"max{noun}"
            if not wants_more and count < limits.get(f"min{noun}", 0):
                return span.pointer, f"min{noun}"
        keywords = ("uniqueItems", "items") if wants_more else ("contains",)
        return span.pointer, self._first_keyword(span, *_LISTED, *keywords)

    def _unique_items(self, span: ValueSpan) -> str:
        """Return "uniqueItems" if the array around a value has that keyword, or else ""."""
        outer = self._parent(span)
        return self._first_keyword(outer, "uniqueItems") if outer else ""

    def _first_keyword(self, span: ValueSpan, *keywords: str) -> str:
        """Return the first of these keywords that the schema has for a value, or else ""."""
        return next((one for one in keywords if any(one in limits for limits in self._alternatives(span))), "")

    def _alternatives(self, span: ValueSpan) -> Sequence[Json]:
        """Return the keywords of each alternative of the schema that has this value's type."""
        return [limits for limits in self._outline.alternatives(span.pointer) if limits["type"] == self._type(span)]

    def _parent(self, span: ValueSpan) -> ValueSpan | None:
        return self._by_pointer.get(span.pointer.rpartition("/")[0]) if span.pointer else None

    def _last_before(self, offset: int) -> ValueSpan | None:
        """Return the last value that starts at or before an offset."""
        index = bisect_right(self._spans, offset, key=lambda span: span.start)
        return self._spans[index - 1] if index else None

    def _type(self, span: ValueSpan) -> str:
        return _TYPES.get(self._text[span.start : span.start + 1], "number")
