"""Keeps the objects and arrays in a *set*, an array with `uniqueItems`, from repeating.

The parser knows nothing of this. A reader follows the text of each open set beside it, and a parse ends where its set
repeats an item. The earlier items that the current one may yet equal are its *candidates*. While it has any, a text is
allowed only if a search finds a *way out*: bytes that the parser takes, and after which the item is certainly new. So
no allowed prefix is a dead end here either. For a set of objects with one boolean, `on`:

    text so far                       candidates   way out
    [{"on": true},                    1            {"on":f
    [{"on": true}, {"on": t           1            none, so the `t` is banned
    [{"on": true}, {"on": f           0            none is needed
    [{"on": true}, {"on": false},     2            none, so the last comma is banned

The search is spared wherever the item can still take more values than the set holds.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from math import inf
from typing import NamedTuple

import numpy as np

from guiderail_shared.jit import Bits, Ints
from guiderail_shared.masks import walk
from guiderail_shared.parser.earley import EarleyRow, Parser, RuleOrigin, Thread
from guiderail_shared.parser.finishing import PLAINEST_FIRST
from guiderail_shared.parser.reading import MID_LEXEME, read_text
from guiderail_shared.tokens.trie import Trie
from guiderail_shared.tokens.vocabulary import Vocabulary
from guiderail_shared.unique_items.array_reader import ArrayReader
from guiderail_shared.unique_items.value_counts import ValueCounter

# Past so many texts, or so many that lead nowhere, there is taken to be no way out.
_SEARCH, _DETOURS, _DETOURS_PER_ITEM = 20_000, 50, 10
_BLANKS = b" \t\n\r"
_PIECES = re.compile(rb"\[|[^][}]*[]}]|[^][}]+")  # A set opens with a piece, and an item ends with one.
_ENDS_ITEM, _ENDS_NEXT_ITEM = re.compile(rb"[]}]"), re.compile(rb",.*[]}]", re.DOTALL)
_ONE_DIGIT = bytes.maketrans(b"123456789", b"000000000")
_BYTES_PER_WAY, _BYTES_PER_COUNT = 600, 50


class OpenSet(NamedTuple):
    """A set whose closing bracket has not been read yet."""

    runs: frozenset[tuple[int, RuleOrigin | None]]  # The rule and origin of each parse in which the array is a set.
    reader: ArrayReader


class ParseState(NamedTuple):
    """The lexemes being read, the parser's row, and the sets that are open."""

    threads: tuple[Thread, ...]
    row: EarleyRow
    open_sets: tuple[OpenSet, ...] = ()

    @property
    def is_alive(self) -> bool:
        return bool(self.threads or self.row.specials or self.row.complete)

    @property
    def candidates(self) -> int:
        """How many earlier items, or parts of them, the text being read may yet repeat."""
        return sum(len(open_set.reader.candidates) for open_set in self.open_sets)

    @property
    def items(self) -> int:
        """How many items all of the open sets hold, counting those that are being read."""
        return sum(len(open_set.reader.items) + 1 for open_set in self.open_sets)

    @property
    def word(self) -> bytes:
        """The number or word that is being read within a set."""
        return next((reader.scalar for _, reader in self.open_sets if not reader.is_in_string), b"")


class UniqueItems:
    """Reads text as the parser does, but refuses what repeats an item of a set. `size` estimates its bytes."""

    def __init__(self, parser: Parser) -> None:
        self.size = 0
        self._parser, self._counter = parser, ValueCounter(parser)
        self._ways_out: dict[ParseState, bytes | None] = {}
        self._value_counts: dict[object, dict[bytes, float]] = {}  # After each token. They hold for any earlier items.

    @classmethod
    def of(cls, parser: Parser) -> "UniqueItems | None":
        """Make one for a parser, or return None if its grammar has no set."""
        return cls(parser) if any(rule.is_set for rule in parser.rules) else None

    def after(self, at: ParseState, text: bytes) -> ParseState:
        """Read a text as `read` does, but return a dead state if there is no way out after it."""
        onward = self.read(at, text)
        if not onward.candidates or self._counter.at(onward.threads, onward.word) > onward.items:
            return onward
        return onward if self.way_out(onward) else ParseState((), MID_LEXEME)

    def banned(self, at: ParseState, allowed: Bits, vocabulary: Vocabulary, trie: Trie) -> list[int]:
        """List the tokens that the parser allows, but that repeat an item or leave no way out."""
        doubtful = [_tokens_with(vocabulary, rb"\[.*[]}].*,")]  # Each may open a set and reach its second item.
        doubtful += (tokens for _, reader in at.open_sets for tokens in _doubtful(reader, allowed, vocabulary, trie))
        tokens = np.unique(np.concatenate(doubtful))
        tokens = tokens[allowed[tokens >> 5] >> (tokens & 31) & 1 == 1]
        is_in_string = any(reader.is_in_string for _, reader in at.open_sets)
        texts = vocabulary.tokens if is_in_string else _without_layout(vocabulary)
        key = at.threads, at.word.translate(_ONE_DIGIT), is_in_string, bool(at.candidates)
        value_counts, items, alike = self._value_counts.setdefault(key, {}), at.items, defaultdict(list)
        for token in tokens.tolist():
            if (text := texts[token]) not in value_counts:
                value_counts[text] = self._values_after(at, vocabulary.tokens[token])
                self.size += _BYTES_PER_COUNT
            if value_counts[text] <= items:
                alike[text].append(token)
        dead = (tokens for tokens in alike.values() if not self.after(at, vocabulary.tokens[tokens[0]]).is_alive)
        return [token for tokens in dead for token in tokens]

    def read(self, at: ParseState, text: bytes) -> ParseState:
        """Read a text as `read_text` does, but drop the parses in which a set has repeated an item."""
        threads, row, open_sets = at
        for piece in _PIECES.findall(text):
            opened = self._opened(threads) if piece == b"[" else None
            threads, row = read_text(self._parser, threads, piece)
            going = []
            for runs, earlier in open_sets:
                if (reader := earlier.read(piece)) and reader.has_repeat:
                    threads = tuple(one for one in threads if (one[0].position[0], one[0].position[2]) not in runs)
                    row = EarleyRow(tuple(one for one in row.threads if one in threads), row.specials, row.complete)
                elif reader:
                    going.append(OpenSet(runs, reader))
            open_sets = (*going, OpenSet(opened, ArrayReader())) if opened else tuple(going)
        return ParseState(threads, row, open_sets)

    def way_out(self, at: ParseState) -> bytes | None:
        """Find a short text after which no item can be a repeat. Return None if this is a dead end."""
        if not (at.is_alive and at.candidates):
            return b"" if at.is_alive else None
        at = at._replace(row=MID_LEXEME)
        if at not in self._ways_out:
            self._ways_out[at] = self._search(at)
            self.size += _BYTES_PER_WAY
        return self._ways_out[at]

    def _values_after(self, at: ParseState, text: bytes) -> float:
        """Count the values that the item can at least take after a text: 0 if the text could finish a repeat."""
        if not text:
            return inf
        if (_ENDS_ITEM if at.candidates else _ENDS_NEXT_ITEM).search(text):
            return 0
        return self._counter.at(read_text(self._parser, at.threads, text)[0], at.word + text)

    def _opened(self, threads: tuple[Thread, ...]) -> frozenset[tuple[int, RuleOrigin | None]]:
        """Return the rule and origin of each parse in which a `[` would open a set."""
        positions = (item.position for item, state, *_ in threads if not state and item.first_bytes >> ord("[") & 1)
        return frozenset((rule, origin) for rule, _, origin, _ in positions if self._parser.rules[rule].is_set)

    def _search(self, start: ParseState) -> bytes | None:
        """Search for a way out, first where the fewest earlier items are alike, and among such states depth first.

        One number has thousands of spellings, so what follows it is tried before those, and exponents last of all.
        """
        order, seen, detours = count(), {start}, _DETOURS + _DETOURS_PER_ITEM * start.items
        pending = [((0, 0, False, 0, next(order)), b"", start)]
        while pending and detours and len(seen) < _SEARCH:
            (_, behind, *_), text, at = heapq.heappop(pending)
            before = len(seen)
            for byte in _next_bytes(at):
                onward = self.read(at, byte)
                if onward.is_alive and not onward.candidates:
                    return text + byte
                if onward.is_alive and (onward := onward._replace(row=MID_LEXEME)) not in seen:
                    if way := self._ways_out.get(onward):
                        return text + byte + way
                    if onward not in self._ways_out:
                        seen.add(onward)
                        word = onward.word.lower()
                        alike = sum(reader.alike for _, reader in onward.open_sets)
                        rank = alike, behind - (not word), b"e" in word, -len(text), next(order)
                        heapq.heappush(pending, (rank, text + byte, onward))
            detours -= len(seen) == before
        if not pending:
            self._ways_out |= dict.fromkeys(seen)
            self.size += _BYTES_PER_WAY * len(seen)
        return None


def _next_bytes(at: ParseState) -> Iterator[bytes]:
    """Yield what the lexemes can read next, the plainest first. Needless layout changes no value, and is left out."""
    bits = 0
    for item, state, *_ in at.threads:
        for low, high, _ in item.lexeme.automaton.arcs(state):
            bits |= (2 << high) - (1 << low)
    if not any(open_set.reader.scalar for open_set in at.open_sets):
        bits = bits & ~sum(1 << blank for blank in _BLANKS) or bits
    return (bytes((byte,)) for byte in PLAINEST_FIRST if bits >> byte & 1)


def _doubtful(reader: ArrayReader, allowed: Bits, vocabulary: Vocabulary, trie: Trie) -> Iterator[Ints]:
    """Yield at least the tokens that repeat an item of this set, or that leave it with candidates."""
    # An item that is certainly new can be followed, within one token, by one that is not.
    yield _tokens_with(vocabulary, rb'".*' * reader.is_in_string + rb"[]}].*" * bool(reader.containers) + b",")
    if reader.candidates:
        yield from _following_candidates(reader, trie) if reader.is_in_string else [walk.members(allowed)]


def _following_candidates(start: ArrayReader, trie: Trie) -> Iterator[Ints]:
    """Yield the tokens that go on with a string as some candidate does."""
    pending = [(0, start)]
    for node, reader in pending:
        expected = {(candidate + b'"')[len(reader.scalar) :][:1] for candidate in reader.candidates} | {b"\\"}
        for byte, child in trie.children(node):
            if (reader.escape or byte in expected) and (onward := reader.read(byte)) and onward.candidates:
                yield trie.tokens_at(child) if onward.is_in_string else trie.tokens_from(child)
                pending += [(child, onward)] * onward.is_in_string


@lru_cache(maxsize=32)
def _tokens_with(vocabulary: Vocabulary, pattern: bytes) -> Ints:
    """Find the tokens in which a regex matches. The regex must need a comma, since only tokens with one are tried."""
    search = re.compile(pattern, re.DOTALL).search
    return np.array([token for token, text in enumerate(vocabulary.tokens) if b"," in text and search(text)], np.int32)


@lru_cache(maxsize=4)
def _without_layout(vocabulary: Vocabulary) -> list[bytes]:
    """Return each token's text with one space for the blanks that it starts with. Their count changes no value."""
    return [b" " + text.lstrip(_BLANKS) if text[:1].isspace() else text for text in vocabulary.tokens]
