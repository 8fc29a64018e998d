"""Keeps the objects and arrays in a *set*, an array with `uniqueItems`, from repeating.

The parser knows nothing of this. A reader follows the text of each open set beside it, and a parse ends where its set
repeats an item. While an item equals the start of an earlier one, a text is allowed only if a search finds a *way out*:
bytes that the parser takes, and after which the item is certainly new. So no allowed prefix is a dead end here either.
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
from guiderail_shared.unique_items.variety import Variety

# Past so many texts, or so many that lead nowhere, there is taken to be no way out.
_SEARCH, _DETOURS, _DETOURS_PER_ITEM = 20_000, 50, 10
_BLANKS = b" \t\n\r"
_PIECES = re.compile(rb"\[|[^][}]*[]}]|[^][}]+")  # A set opens with a piece, and an item ends with one.
_ENDS_ITEM, _ENDS_NEXT_ITEM = re.compile(rb"[]}]"), re.compile(rb",.*[]}]", re.DOTALL)
_ONE_DIGIT = bytes.maketrans(b"123456789", b"000000000")
_BYTES_PER_WAY, _BYTES_PER_VARIETY = 600, 50


class OpenSet(NamedTuple):
    runs: frozenset[tuple[int, RuleOrigin | None]]  # The rule and origin of each parse in which the array is a set.
    reader: ArrayReader


class ParseState(NamedTuple):
    threads: tuple[Thread, ...]
    row: EarleyRow
    watches: tuple[OpenSet, ...] = ()

    @property
    def is_alive(self) -> bool:
        return bool(self.threads or self.row.specials or self.row.complete)

    @property
    def rivals(self) -> int:
        return sum(len(watch.reader.rivals) for watch in self.watches)

    @property
    def items(self) -> int:
        """In all of the open sets, with the item that is being read."""
        return sum(len(watch.reader.items) + 1 for watch in self.watches)

    @property
    def word(self) -> bytes:
        """The number or word that is being read within a set."""
        return next((reader.scalar for _, reader in self.watches if not reader.is_in_string), b"")


class UniqueItems:
    """`size` estimates its bytes."""

    def __init__(self, parser: Parser) -> None:
        self.size = 0
        self._parser, self._variety = parser, Variety(parser)
        self._ways: dict[ParseState, bytes | None] = {}
        self._varieties: dict[object, dict[bytes, float]] = {}  # After each token. They hold for any earlier items.

    @classmethod
    def of(cls, parser: Parser) -> "UniqueItems | None":
        """None for a grammar that has no set."""
        return cls(parser) if any(rule.is_set for rule in parser.rules) else None

    def after(self, at: ParseState, text: bytes) -> ParseState:
        """As `read`, but not alive if there is no way out."""
        onward = self.read(at, text)
        if not onward.rivals or self._variety.at(onward.threads, onward.word) > onward.items:
            return onward
        return onward if self.way_out(onward) else ParseState((), MID_LEXEME)

    def banned(self, at: ParseState, allowed: Bits, vocabulary: Vocabulary, trie: Trie) -> list[int]:
        """Those of the tokens that the parser allows after which no reading is alive."""
        doubtful = [_tokens_with(vocabulary, rb"\[.*[]}].*,")]  # Each may open a set and reach its second item.
        doubtful += (tokens for _, reader in at.watches for tokens in _doubtful(reader, allowed, vocabulary, trie))
        tokens = np.unique(np.concatenate(doubtful))
        tokens = tokens[allowed[tokens >> 5] >> (tokens & 31) & 1 == 1]
        is_in_string = any(reader.is_in_string for _, reader in at.watches)
        texts = vocabulary.tokens if is_in_string else _without_layout(vocabulary)
        key = at.threads, at.word.translate(_ONE_DIGIT), is_in_string, bool(at.rivals)
        varieties, items, alike = self._varieties.setdefault(key, {}), at.items, defaultdict(list)
        for token in tokens.tolist():
            if (text := texts[token]) not in varieties:
                varieties[text] = self._variety_after(at, vocabulary.tokens[token])
                self.size += _BYTES_PER_VARIETY
            if varieties[text] <= items:
                alike[text].append(token)
        dead = (tokens for tokens in alike.values() if not self.after(at, vocabulary.tokens[tokens[0]]).is_alive)
        return [token for tokens in dead for token in tokens]

    def read(self, at: ParseState, text: bytes) -> ParseState:
        """As `read_text`, but without the parses in which a set has repeated an item."""
        threads, row, watches = at
        for piece in _PIECES.findall(text):
            opened = self._opened(threads) if piece == b"[" else None
            threads, row = read_text(self._parser, threads, piece)
            going = []
            for runs, earlier in watches:
                if (reader := earlier.read(piece)) and reader.has_repeat:
                    threads = tuple(one for one in threads if (one[0].place[0], one[0].place[2]) not in runs)
                    row = EarleyRow(tuple(one for one in row.threads if one in threads), row.specials, row.complete)
                elif reader:
                    going.append(OpenSet(runs, reader))
            watches = (*going, OpenSet(opened, ArrayReader())) if opened else tuple(going)
        return ParseState(threads, row, watches)

    def way_out(self, at: ParseState) -> bytes | None:
        """A short text after which no item can be a repeat, or None if this is a dead end."""
        if not (at.is_alive and at.rivals):
            return b"" if at.is_alive else None
        at = at._replace(row=MID_LEXEME)
        if at not in self._ways:
            self._ways[at] = self._search(at)
            self.size += _BYTES_PER_WAY
        return self._ways[at]

    def _variety_after(self, at: ParseState, text: bytes) -> float:
        """It is 0 if the text could finish an item that repeats."""
        if not text:
            return inf
        if (_ENDS_ITEM if at.rivals else _ENDS_NEXT_ITEM).search(text):
            return 0
        return self._variety.at(read_text(self._parser, at.threads, text)[0], at.word + text)

    def _opened(self, threads: tuple[Thread, ...]) -> frozenset[tuple[int, RuleOrigin | None]]:
        places = (item.place for item, state, *_ in threads if not state and item.first_bytes >> ord("[") & 1)
        return frozenset((rule, origin) for rule, _, origin, _ in places if self._parser.rules[rule].is_set)

    def _search(self, start: ParseState) -> bytes | None:
        """Goes first where the fewest earlier items are alike, and among such places depth first.

        One number has thousands of spellings, so what follows it is tried before those, and exponents last of all.
        """
        order, seen, detours = count(), {start}, _DETOURS + _DETOURS_PER_ITEM * start.items
        pending = [((0, 0, False, 0, next(order)), b"", start)]
        while pending and detours and len(seen) < _SEARCH:
            (_, behind, *_), text, at = heapq.heappop(pending)
            before = len(seen)
            for byte in _next_bytes(at):
                onward = self.read(at, byte)
                if onward.is_alive and not onward.rivals:
                    return text + byte
                if onward.is_alive and (onward := onward._replace(row=MID_LEXEME)) not in seen:
                    if way := self._ways.get(onward):
                        return text + byte + way
                    if onward not in self._ways:
                        seen.add(onward)
                        word = onward.word.lower()
                        alike = sum(reader.alike for _, reader in onward.watches)
                        rank = alike, behind - (not word), b"e" in word, -len(text), next(order)
                        heapq.heappush(pending, (rank, text + byte, onward))
            detours -= len(seen) == before
        if not pending:
            self._ways |= dict.fromkeys(seen)
            self.size += _BYTES_PER_WAY * len(seen)
        return None


def _next_bytes(at: ParseState) -> Iterator[bytes]:
    """What the lexemes can read next, the plainest first. Needless layout changes no value, and is left out."""
    bits = 0
    for item, state, *_ in at.threads:
        for low, high, _ in item.lexeme.automaton.arcs(state):
            bits |= (2 << high) - (1 << low)
    if not any(watch.reader.scalar for watch in at.watches):
        bits = bits & ~sum(1 << blank for blank in _BLANKS) or bits
    return (bytes((byte,)) for byte in PLAINEST_FIRST if bits >> byte & 1)


def _doubtful(reader: ArrayReader, allowed: Bits, vocabulary: Vocabulary, trie: Trie) -> Iterator[Ints]:
    """At least the tokens that repeat an item of this set, or that leave it with rivals."""
    # An item that is certainly new can be followed, within one token, by one that is not.
    yield _tokens_with(vocabulary, rb'".*' * reader.is_in_string + rb"[]}].*" * bool(reader.containers) + b",")
    if reader.rivals:
        yield from _following_rivals(reader, trie) if reader.is_in_string else [walk.members(allowed)]


def _following_rivals(start: ArrayReader, trie: Trie) -> Iterator[Ints]:
    """The tokens that go on with a string as some rival does."""
    pending = [(0, start)]
    for node, reader in pending:
        expected = {(rival + b'"')[len(reader.scalar) :][:1] for rival in reader.rivals} | {b"\\"}
        for byte, child in trie.children(node):
            if (reader.escape or byte in expected) and (onward := reader.read(byte)) and onward.rivals:
                yield trie.tokens_at(child) if onward.is_in_string else trie.tokens_from(child)
                pending += [(child, onward)] * onward.is_in_string


@lru_cache(maxsize=32)
def _tokens_with(vocabulary: Vocabulary, pattern: bytes) -> Ints:
    """The pattern holds a comma."""
    search = re.compile(pattern, re.DOTALL).search
    return np.array([token for token, text in enumerate(vocabulary.tokens) if b"," in text and search(text)], np.int32)


@lru_cache(maxsize=4)
def _without_layout(vocabulary: Vocabulary) -> list[bytes]:
    """Each token with one space for the blanks that it starts with. How many there are changes no value."""
    return [b" " + text.lstrip(_BLANKS) if text[:1].isspace() else text for text in vocabulary.tokens]
