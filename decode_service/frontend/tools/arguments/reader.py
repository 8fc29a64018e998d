r"""Reads a call's arguments as they arrive, and rewrites them as JSON. The grammar guarantees their shape.

Each piece of the JSON remembers where its source began, so a position in one is a position in the other:

    source   (    city=     '   Lima   '   ,    ok=     True   )
    JSON     {    "city":   "   Lima   "   ,    "ok":   true   }

A reader is a generator, which yields whenever it needs more of the source.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Generator, Iterator
from typing import NamedTuple, Protocol

from decode_service.frontend.output.json_fields import JsonScanner
from decode_service.frontend.output.overruled import Wish
from decode_service.frontend.tools.marked import marked_text
from guiderail_shared.grammar.syntax import ArgumentSyntax

_BLANKS = re.compile(rb"[ \t\n\r]*")
_WORD = re.compile(rb"[\w.+-]+(?=[^\w.+-])")
_NEEDS_ESCAPE = re.compile(rb'([\x00-\x1f"\\])')
_IN_QUOTES = re.compile(rb"""[^\x00-\x1f"'\\]+|\\.|[^\\]""", re.DOTALL)
_MARKS = {b"(": b"{", b")": b"}", b",": b", ", b":": b": ", b"=": b": ", b"'": b'"'}
_WORDS = {b"True": b"true", b"False": b"false", b"None": b"null"}
_SPELLED_OTHERWISE = re.compile(rb"True|False|None|[')]")


class Arguments(Protocol):
    """One call's arguments. Offsets in the source count from where those begin."""

    json: bytearray  # As much as is known.

    def feed(self, data: bytes, *, is_last: bool = False) -> bytes | None:
        """Read more marked bytes. Once the arguments are complete, return what follows them."""

    def json_offset(self, offset: int) -> int:
        """Return the offset in the JSON that stands for an offset in the source."""

    def json_wish(self, wish: Wish) -> Wish:
        """Return what the model would have wished for in JSON. The wish diverges from the source at its first byte."""


class JsonArguments:
    """Arguments that are JSON already."""

    def __init__(self) -> None:
        self._scanner, self._skipped = JsonScanner(), 0
        self.json = self._scanner.text

    def feed(self, data: bytes, *, is_last: bool = False) -> bytes | None:
        if not self.json:
            self._skipped += len(data) - len(data := data.lstrip())
        spans = self._scanner.feed(data, is_last=is_last)
        if not spans or spans[-1].pointer:
            return None
        rest = bytes(self.json[spans[-1].end :])
        del self.json[spans[-1].end :]
        return rest

    def json_offset(self, offset: int) -> int:
        return min(max(offset - self._skipped, 0), len(self.json))

    def json_wish(self, wish: Wish) -> Wish:
        return Wish(self.json_offset(wish.offset), wish.text)


class _Piece(NamedTuple):
    source: int
    target: int
    is_copy: bool  # Whether its bytes stand for the source's one by one.
    closer: bytes  # What ends the string that it is in, if it is in one.


class LiteralArguments:
    """Arguments in the style of Python or of Gemma: JSON's structure, with other keys, quotes and words."""

    def __init__(self, syntax: ArgumentSyntax) -> None:
        self.json, self._source, self._at = bytearray(), bytearray(), 0
        self._syntax, self._pieces = syntax, list[_Piece]()
        self._closer = marked_text(syntax.after_value, syntax.tokens)
        self._reading = self._read()

    def feed(self, data: bytes, *, is_last: bool = False) -> bytes | None:
        self._source += data
        return bytes(self._source[self._at :]) if next(self._reading, True) else None

    def json_offset(self, offset: int) -> int:
        index = bisect_right(self._pieces, offset, key=lambda piece: piece.source)
        if not index or offset >= self._at:
            return len(self.json) if index else 0
        piece = self._pieces[index - 1]
        return piece.target + (offset - piece.source) * piece.is_copy

    def json_wish(self, wish: Wish) -> Wish:
        offset, text = wish
        index = bisect_right(self._pieces, offset, key=lambda piece: piece.source)
        if not (closer := index and self._pieces[index - 1].closer):
            text = _SPELLED_OTHERWISE.sub(lambda found: (_WORDS | _MARKS)[found[0]], text)
            return Wish(self.json_offset(offset), text)
        # All of a closing tag but its last byte may have been taken as more of the string.
        begun = next((n for n in range(1, len(closer)) if self._source.endswith(closer[:n], 0, offset)), 0)
        if begun and closer[begun:].startswith(text[: len(closer) - begun]):
            return Wish(self.json_offset(offset - begun), b'"')
        more, is_closed, _ = text.partition(closer[:1])
        if not more.strip(b"\n") and self._syntax.padding:
            more, is_closed = b"", closer
        return Wish(self.json_offset(offset), more.replace(b'"', b'\\"') + b'"' * bool(is_closed))

    def _read(self) -> Iterator[None]:
        return self._value()

    def _value(self) -> Iterator[None]:
        """Read one value, with all that it holds."""
        style, source = self._syntax.style, self._source
        are_objects, is_key = list[bool](), False  # Of each container that is open.
        while True:
            yield from self._skip_blanks()
            byte = bytes(source[self._at : self._at + 1])
            if byte in b"[{" or (byte == b"(" and style == "python"):
                are_objects.append(is_key := byte != b"[")
                self._write(1, _MARKS.get(byte, byte))
            elif are_objects and byte in (b")]},:=" if style == "python" else b"]},:"):
                is_key = byte == b"," and are_objects[-1]
                del are_objects[len(are_objects) - (byte in b")]}") :]
                self._write(1, _MARKS.get(byte, byte))
            elif byte in b"\"'":
                yield from self._quoted(byte)
            elif style == "gemma" and byte == self._closer[:1]:
                yield from self._wait_for(len(self._closer))
                self._write(len(self._closer), b'"')
                yield from self._raw(b"")
            elif is_key and style != "tags":
                end = yield from self._find(b"=" if style == "python" else b":", self._at)
                self._write(end - self._at, as_string(source[self._at : end]))
            else:
                while not (word := _WORD.match(source, self._at)):
                    yield
                if self.json[-1:] not in b"[ ":  # A raw string such as [1 2] must not become the JSON [12].
                    self._write(0, b" ")
                self._write(len(word[0]), _WORDS.get(bytes(word[0]), word[0]), is_copy=True)
            if not are_objects:
                return

    def _quoted(self, quote: bytes) -> Iterator[None]:
        """Read a string in JSON's or Python's quotes."""
        self._write(1, b'"')
        while True:
            while not (found := _IN_QUOTES.match(self._source, self._at)):
                yield
            if (text := bytes(found[0])) == quote:
                return self._write(1, b'"', closer=quote)
            rewritten = b"'" if text == b"\\'" else text if text[:1] == b"\\" else _escaped(text)
            self._write(len(text), rewritten, is_copy=rewritten == text, closer=quote)

    def _raw(self, padding: bytes) -> Iterator[None]:
        """Read the rest of a string that has no escapes, and its closer. One `padding` before that is no part of it."""
        source, closers = self._source, (padding + self._closer, self._closer)
        while (end := source.find(self._closer, self._at)) < 0:
            starts = range(max(len(source) - len(closers[0]), self._at), len(source) + 1)
            self._write_raw(next(at for at in starts if any(one.startswith(source[at:]) for one in closers)))
            yield
        self._write_raw(end - len(padding) * source.endswith(padding, self._at, end))
        self._write(end + len(self._closer) - self._at, b'"', closer=self._closer)

    def _write_raw(self, end: int) -> None:
        for text in filter(None, _NEEDS_ESCAPE.split(self._source[self._at : end])):
            rewritten = _escaped(text)
            self._write(len(text), rewritten, is_copy=rewritten == text, closer=self._closer)

    def _write(self, count: int, text: bytes, *, is_copy: bool = False, closer: bytes = b"") -> None:
        """Write the JSON that stands for the next `count` bytes of the source."""
        self._pieces.append(_Piece(self._at, len(self.json), is_copy, closer))
        self.json += text
        self._at += count

    def _skip_blanks(self) -> Iterator[None]:
        if (end := (yield from self._after_blanks(self._at))) > self._at:
            self._write(end - self._at, b"")

    def _after_blanks(self, start: int) -> Generator[None, None, int]:
        """Wait for a byte that is not whitespace, and return its offset."""
        while (start := _end_of(_BLANKS.match(self._source, start))) == len(self._source):
            yield
        return start

    def _find(self, text: bytes, start: int) -> Generator[None, None, int]:
        """Wait for a text, and return its offset."""
        while (at := self._source.find(text, start)) < 0:
            start = max(len(self._source) - len(text), start)
            yield
        return at

    def _wait_for(self, count: int) -> Iterator[None]:
        while len(self._source) < self._at + count:
            yield


def as_string(text: bytes | bytearray) -> bytes:
    """Return a text as a JSON string."""
    return b'"%s"' % _escaped(text)


def _escaped(text: bytes | bytearray) -> bytes:
    return _NEEDS_ESCAPE.sub(lambda found: json.dumps(found[0].decode())[1:-1].encode(), bytes(text))


def _end_of(match: re.Match[bytes] | None) -> int:
    assert match
    return match.end()
