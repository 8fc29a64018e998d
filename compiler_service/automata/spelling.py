"""Turns an automaton over characters into one over bytes: as plain UTF-8, or as the inside of a JSON string.

A character's state keeps its number. States for the middle of a character are added after those, and shared.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from compiler_service import limits
from compiler_service.automata.dfa import Dfa
from guiderail_shared.grammar.automaton import ACCEPTS, TICKS, Arc, Automaton

Spans = tuple[tuple[int, int, int], ...]  # Sorted ranges of numbers, each with the state that it leads to.

_UTF8 = ((0, 0x7F, 0, 0), (0x80, 0x7FF, 0xC0, 1), (0x800, 0xFFFF, 0xE0, 2), (0x10000, 0x10FFFF, 0xF0, 3))
_BLANKS = ((0x09, 0x0A), (0x0D, 0x0D))
_SHORT_ESCAPES = dict(zip(b"\\\b\f\n\r\t", b"\\bfnrt", strict=True))
_NO_SHORT_ESCAPE = ((0, 7), (0x0B, 0x0B), (0x0E, 0x1F))
_SMALL_TRIE = 1024  # Bytes of text. A trie of no more is kept for later grammars.
_BACKSLASH, _U = b"\\u"


class Quoting(NamedTuple):
    """How a string is quoted. A Python string may also escape either quote, and hold tabs and line breaks as such."""

    quote: str = '"'
    is_python: bool = False


JSON_QUOTING = Quoting()


@lru_cache(maxsize=512)
def as_utf8(dfa: Dfa) -> Automaton:
    """Spell an automaton's texts in UTF-8. Each character ticks: it counts one towards a lexeme's length."""
    encoder = _ByteEncoder(len(dfa.moves))
    for state in range(len(dfa.moves)):
        encoder.arcs[state] = encoder.utf8(tuple(dfa.ranges(state)))
        encoder.flags[state] = TICKS | ACCEPTS * (state in dfa.finals)
    return Automaton.from_arcs(encoder.arcs, encoder.flags)


@lru_cache(maxsize=512)
def as_json_string(
    dfa: Dfa, *, one_spelling: bool = False, closes: bool = True, quoting: Quoting = JSON_QUOTING
) -> Automaton:
    """Spell an automaton's texts as what follows a JSON string's opening quote, with the other quote if it `closes`.

    Each decoded character ticks. With `one_spelling`, a character is escaped only as `json.dumps` would without
    `ensure_ascii`.
    """
    end, quote, is_lax = len(dfa.moves), ord(quoting.quote), quoting.is_python and not one_spelling
    unescaped = *(_BLANKS if is_lax else ()), (0x20, quote - 1), (quote + 1, 0x5B), (0x5D, 0x10FFFF)
    escaped = [quote] if one_spelling else b"\"'/" if is_lax else b'"/'
    short = _SHORT_ESCAPES | {char: char for char in escaped}
    encoder = _ByteEncoder(end + closes)
    encoder.flags[end:] = [ACCEPTS] * closes
    for state in range(end):
        spans = tuple(dfa.ranges(state))
        arcs = encoder.utf8(_clip(spans, *unescaped))
        if escapes := encoder.escapes(spans, short, one_spelling):
            arcs.append((_BACKSLASH, _BACKSLASH, encoder.state(escapes)))
        if state in dfa.finals and closes:
            arcs.append((quote, quote, end))
        encoder.arcs[state] = sorted(arcs)
        encoder.flags[state] = TICKS | ACCEPTS * (state in dfa.finals and not closes)
    return Automaton.from_arcs(encoder.arcs, encoder.flags)


@lru_cache(maxsize=512)
def with_opening_quote(inside: Automaton, quoting: Quoting = JSON_QUOTING) -> Automaton:
    """Put a quote before the automaton, to make a whole JSON string. The quote ticks too."""
    moved = ([(low, high, target + 1) for low, high, target in inside.arcs(state)] for state in range(len(inside)))
    return Automaton.from_arcs([[(ord(quoting.quote), ord(quoting.quote), 1)], *moved], [0, *inside.flags])


def literals(texts: frozenset[bytes]) -> Automaton:
    """Return the automaton of exactly these texts, as a trie."""
    return _small_trie(texts) if sum(map(len, texts)) <= _SMALL_TRIE else _trie(texts)


@lru_cache(maxsize=1024)
def _small_trie(texts: frozenset[bytes]) -> Automaton:
    return _trie(texts)


def _trie(texts: frozenset[bytes]) -> Automaton:
    arcs: list[list[Arc]] = [[]]
    flags = [0]
    for text in sorted(texts):
        state = 0
        for byte in text:
            if not arcs[state] or arcs[state][-1][0] != byte:
                arcs[state].append((byte, byte, len(arcs)))
                arcs.append([])
                flags.append(0)
            state = arcs[state][-1][2]
        flags[state] = ACCEPTS
        limits.ARCS.check(len(arcs))
    return Automaton.from_arcs(arcs, flags)


class _ByteEncoder:
    """Collects the states and arcs of an automaton over bytes."""

    def __init__(self, states: int) -> None:
        self.arcs: list[list[Arc]] = [[] for _ in range(states)]
        self.flags = [0] * states
        self._added: dict[tuple[Arc, ...], int] = {}
        self._tails: dict[object, int] = {}
        self._work = 0

    def state(self, arcs: Iterable[Arc]) -> int:
        """Return the state that has these arcs, adding it if there is none."""
        key = tuple(sorted(arcs))
        self._work += len(key)
        limits.ARCS.check(self._work)
        limits.spend(8 + 2 * len(key))
        if key not in self._added:
            self._added[key] = len(self.arcs)
            self.arcs.append(list(key))
            self.flags.append(0)
        return self._added[key]

    def utf8(self, spans: Spans) -> list[Arc]:
        """Return the arcs that read the first byte of these characters."""
        if not spans or spans[-1][1] < 0x80:
            return list(spans)
        return [
            (lead + first, lead + last, self._continuation(inner, more))
            for low, high, lead, more in _UTF8
            for first, last, inner in _leading_digits(_clip(spans, (low, high)), 64**more)
        ]

    def escapes(self, spans: Spans, short: dict[int, int], one_spelling: bool) -> list[Arc]:
        """Return the arcs that follow a backslash. `short` has the letter of each character that has one."""
        arcs = [(short[char], short[char], to) for char in short for _, _, to in _clip(spans, (char, char))]
        units = _clip(spans, *_NO_SHORT_ESCAPE) if one_spelling else self._utf16(spans)
        if units:
            arcs.append((_U, _U, self._hex(units, 4, any_case=not one_spelling)))
        return arcs

    def _utf16(self, spans: Spans) -> Spans:
        """Return the first code units of these characters. A high surrogate leads to the escape of its low one."""
        units = list(_clip(spans, (0, 0xFFFF)))
        for first, last, inner in _leading_digits(_clip(spans, (0x10000, 0x10FFFF)), 1024):
            lows = self._hex(tuple((0xDC00 + low, 0xDC00 + high, to) for low, high, to in inner), 4, any_case=True)
            second = self.state([(_BACKSLASH, _BACKSLASH, self.state([(_U, _U, lows)]))])
            units.append((0xD7C0 + first, 0xD7C0 + last, second))
        return tuple(sorted(units))

    def _continuation(self, spans: Spans, count: int) -> int:
        if count and (spans, count) not in self._tails:
            self._tails[spans, count] = self.state(
                (0x80 + first, 0x80 + last, self._continuation(inner, count - 1))
                for first, last, inner in _leading_digits(spans, 64 ** (count - 1))
            )
        return self._tails[spans, count] if count else spans[0][2]

    def _hex(self, spans: Spans, count: int, *, any_case: bool) -> int:
        if count and (spans, count, any_case) not in self._tails:
            digits = tuple(
                (first, last, self._hex(inner, count - 1, any_case=any_case))
                for first, last, inner in _leading_digits(spans, 16 ** (count - 1))
            )
            rows = [(0, 9, ord("0")), (10, 15, ord("a") - 10)] + [(10, 15, ord("A") - 10)] * any_case
            self._tails[spans, count, any_case] = self.state(
                (base + first, base + last, to)
                for low, high, base in rows
                for first, last, to in _clip(digits, (low, high))
            )
        return self._tails[spans, count, any_case] if count else spans[0][2]


def _clip(spans: Spans, *windows: tuple[int, int]) -> Spans:
    return tuple(
        (max(low, first), min(high, last), to)
        for first, last in windows
        for low, high, to in spans
        if low <= last and first <= high
    )


def _leading_digits(spans: Spans, place: int) -> Iterator[tuple[int, int, Spans]]:
    """Group numbers by `number // place`. Yield runs of such digits, each with the spans of its remainders."""
    runs = defaultdict(list)
    for low, high, to in spans:
        while low <= high:
            first, offset = divmod(low, place)
            last = first if offset else max(first, (high + 1) // place - 1)
            end = min(high, (last + 1) * place - 1)
            runs[first, last].append((offset, end - last * place, to))
            low = end + 1
    return ((first, last, tuple(inner)) for (first, last), inner in runs.items())
