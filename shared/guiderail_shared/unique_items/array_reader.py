"""Reads the text of one JSON array, and tells whether an item repeats an earlier one. It knows nothing of grammars.

Items are compared as values, so layout, key order, escapes and the spelling of numbers make no difference. A container
is the set of its members, each a key or an index with its value, and of its opening bracket. A string is its UTF-8
after a quote.
"""

import json
import re
from collections.abc import Hashable
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

_QUOTE, _BACKSLASH, _COMMA, _OPEN_ARRAY = b'"\\,['
_WORD_BYTES = frozenset(b"0123456789+-.Etruefalsn")
_DIGITS, _ROUNDING = 14, Decimal("1e-15")  # Within so many digits, rounding to a float moves a number by one at most.
_WHOLE_ESCAPE = re.compile(rb"\\[^u]|\\u....")
_HIGH_SURROGATE, _PAIR = re.compile(rb"\xed[\xa0-\xaf].\Z"), re.compile(rb"\xed[\xa0-\xaf].\xed[\xb0-\xbf].\Z")
_NONE: frozenset[Any] = frozenset()


class _Container(NamedTuple):
    """An object or an array that is open within the item being read."""

    members: frozenset[tuple[Hashable, Hashable]]
    candidates: frozenset[Any]  # The earlier containers that it may yet turn out to equal.
    next_key: bytes | int | None  # The key or index of the next value. None if a key comes first.


class ArrayReader(NamedTuple):
    """The immutable state of reading an array, from after its opening bracket.

    Scalar items are passed over, since lexemes tell those apart.
    """

    items: frozenset[Any] = _NONE
    candidates: frozenset[Any] = _NONE  # What earlier items have here. With none, this item is certainly new.
    containers: tuple[_Container, ...] = ()  # Those that are open within the item.
    scalar: bytes = b""  # The string, number or word being read.
    escape: bytes = b""
    has_repeat: bool = False

    @property
    def is_in_string(self) -> bool:
        return self.scalar[:1] == b'"'

    @property
    def alike(self) -> int:
        """How many earlier items have each whole member of this one."""
        return len(self.containers[0].candidates if self.containers else self.candidates)

    @property
    def size(self) -> int:
        """An estimate of the bytes that it does not share with the reader before it."""
        return 400 + len(self.scalar) + 50 * (len(self.candidates) + (0 if self.containers else len(self.items)))

    def read(self, text: bytes) -> "ArrayReader | None":
        """Return the state after a text. Return None once the array has ended, or if the text is not JSON."""
        reader: ArrayReader | None = self
        try:
            for byte in text:
                reader = reader and reader._step(byte)
        except ValueError:
            return None
        return reader

    def _step(self, byte: int) -> "ArrayReader | None":
        if self.is_in_string:
            return self._step_in_string(byte)
        if byte in _WORD_BYTES:
            return self._step_in_word(byte)
        if self.scalar:
            return self._after(_value_of(self.scalar))._step(byte)
        if byte == _QUOTE:
            return self._replace(scalar=b'"', candidates=self._expected(bytes))
        if byte in b"[{":
            members = frozenset({(None, byte)})
            candidates = frozenset(filter(members.issubset, self._expected(frozenset)))
            opened = _Container(members, candidates, 1 if byte == _OPEN_ARRAY else None)
            return self._replace(containers=(*self.containers, opened), candidates=candidates)
        if byte in b"]}" and self.containers:
            return self._replace(containers=self.containers[:-1])._after(self.containers[-1].members)
        if byte == _COMMA and not self.containers:
            return self._replace(candidates=self.items)
        return self if byte in b" \t\n\r,:" else None

    def _step_in_word(self, byte: int) -> "ArrayReader":
        candidates = self.candidates if self.scalar else self._expected(int | float | str)
        word = self.scalar + bytes((byte,))
        if candidates:
            known = _significant(word.decode())
            candidates = frozenset([one for one in candidates if any(way.startswith(known) for way in _spellings(one))])
        return ArrayReader(self.items, candidates, self.containers, word, b"", self.has_repeat)

    def _step_in_string(self, byte: int) -> "ArrayReader":
        if self.escape or byte == _BACKSLASH:
            if not _WHOLE_ESCAPE.fullmatch(escape := self.escape + bytes((byte,))):
                return self._replace(escape=escape)
            text = _PAIR.sub(_joined, self.scalar + json.loads(b'"%s"' % escape).encode(errors="surrogatepass"))
            known = _HIGH_SURROGATE.sub(b"", text)  # It may be half of a character.
        elif byte == _QUOTE:
            return self._after(self.scalar)
        else:
            text = known = self.scalar + bytes((byte,))
        candidates = self.candidates and frozenset([one for one in self.candidates if one.startswith(known)])
        return ArrayReader(self.items, candidates, self.containers, text, b"", self.has_repeat)

    def _expected(self, kind: Any) -> frozenset[Any]:
        """Return what the candidates have of this kind, as the key or value that starts here."""
        found = self.candidates
        if found and self.containers:
            next_key = self.containers[-1].next_key
            members = (member for candidate in found for member in candidate)
            found = frozenset(key if next_key is None else value for key, value in members if next_key in (None, key))
        return frozenset(one for one in found if isinstance(one, kind))

    def _after(self, value: Any) -> "ArrayReader":
        """Return the state once a key or value has been read."""
        if not self.containers:
            items = self.items | {value} if isinstance(value, frozenset) else self.items
            return ArrayReader(items, has_repeat=self.has_repeat or value in self.items)
        *outer, (members, candidates, next_key) = self.containers
        if next_key is None:
            inner = _Container(members, candidates if value in self.candidates else _NONE, value)
        else:
            members |= {(next_key, value)}
            candidates = frozenset(filter(members.issubset, candidates))
            inner = _Container(members, candidates, next_key + 1 if isinstance(next_key, int) else None)
        return ArrayReader(self.items, inner.candidates, (*outer, inner), has_repeat=self.has_repeat)


def _value_of(word: bytes) -> int | float | str:
    """Parse a number as Python does. Other words stay text, since `True` would equal 1."""
    return word.decode() if word in (b"true", b"false", b"null") else json.loads(word)


def _significant(word: str) -> str:
    """Return what the start of a word tells of its value: of a number, its first digits, wherever its point is."""
    return word if word[0] in "tfn" else word.lower().partition("e")[0].replace(".", "").lstrip("-0")[:_DIGITS]


@lru_cache(maxsize=4096, typed=True)
def _spellings(value: int | float | str) -> tuple[str, ...]:
    """Return what is significant in the words that are read as this value. A number may have been rounded to it."""
    if isinstance(value, str):
        return (value,)
    near = (Decimal(value) * (1 + side * _ROUNDING) for side in (-1, 1))
    return tuple({_significant(f"{number:e}").ljust(_DIGITS, "0") for number in near})


def _joined(pair: re.Match[bytes]) -> bytes:
    return pair[0].decode(errors="surrogatepass").encode("utf-16", "surrogatepass").decode("utf-16").encode()
