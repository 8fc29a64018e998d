"""Masks for parser states, cached per vocabulary and bounded in bytes.

A mask is the union of reaches: those of the lexemes being read, and of every lexeme that the parser lets follow within
one token. The parser is asked once per lexeme on that path, never per byte or per token.
"""

from collections import defaultdict
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from shared.jit import Bits
from shared.parser import Ending, Item, Parser, Row, Thread
from shared.reach import Frontier, Reach, Reaches
from shared.snapshot import Snapshot, SnapshotError
from shared.trie import Trie
from shared.vocabulary import Vocabulary

MAX_BYTES = 256 << 20
_BYTES_PER_ENTRY = 300

Lead = tuple[Item, Reach]


class Mask(NamedTuple):
    """`doubtful` tokens finish two distinct lexemes, so only reading them can tell whether the two texts differ."""

    bits: Bits
    doubtful: tuple[int, ...]


class Masks:
    """Everything cached for one vocabulary. Past `MAX_BYTES` it all goes, and what is in use is built again."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.trie = Trie(vocabulary.tokens)
        self._words = (len(vocabulary) + 31) // 32
        self._fingerprint = vocabulary.fingerprint
        self._named = vocabulary.named
        self._stop = Reach(np.array(sorted(vocabulary.stop_tokens), np.int32), None)
        self._forget()

    @staticmethod
    def of(vocabulary: Vocabulary) -> "Masks":
        if vocabulary not in _BY_VOCABULARY:
            _BY_VOCABULARY[vocabulary] = Masks(vocabulary)
        return _BY_VOCABULARY[vocabulary]

    @property
    def size(self) -> int:
        return self._size + self.parser.size + self.reaches.size

    def start(self, snapshot: Snapshot) -> Row:
        self.stay_within_limit()
        row = self._starts.get(snapshot)
        if row is None:
            if missing := snapshot.special_names - self._named.keys():
                raise SnapshotError(f"the vocabulary has no token {min(missing)}")
            try:
                for warm in snapshot.warm.get(self._fingerprint, ()):
                    self.reaches.adopt(*warm)
            except ValueError as error:
                raise SnapshotError(str(error)) from None
            row = self._starts[snapshot] = self.parser.start(snapshot.rules)
            self._size += snapshot.size  # The tables keep its rules alive.
        return row

    def mask(self, threads: tuple[Thread, ...], row: Row) -> Mask:
        root = self.reaches.root
        key = tuple([self._lead(thread, root) for thread in threads]), row.specials, row.complete
        mask = self._masks.get(key)
        if mask is None:
            parts, doubtful = self._follow(key[0])
            if row.complete:
                parts.add(self._stop)
            if row.specials:
                parts.add(Reach(np.array([self._named[name] for name, _ in row.specials], np.int32), None))
            mask = self._masks[key] = Mask(self._union(frozenset(parts)), tuple(doubtful))
            self._size += _BYTES_PER_ENTRY + 64 * len(threads)
            self.stay_within_limit()
        return mask

    def stay_within_limit(self) -> None:
        if self.size > MAX_BYTES:
            self._forget()

    def _forget(self) -> None:
        self.parser = Parser()
        self.reaches = Reaches(self.trie, self._words)
        self._size = 0
        self._starts: WeakKeyDictionary[Snapshot, Row] = WeakKeyDictionary()
        self._masks: dict[object, Mask] = {}
        self._unions: dict[frozenset[Reach], Bits] = {}

    def _lead(self, thread: Thread, start: Frontier) -> Lead:
        item, state, length, text = thread
        lexeme = item.lexeme
        situation = self.reaches.situation(lexeme, state, length)
        if lexeme.taken is None:
            return item, self.reaches.reach(lexeme, situation, start)
        endings = self.reaches.endings(lexeme, situation, start)
        rests = [used[len(text) :] for used in (*lexeme.taken, *item.place.tally.texts) if used.startswith(text)]
        shunned = sorted(node for rest in rests for node in endings.get(rest, ()))
        return item, self.reaches.reach(lexeme, situation, start, tuple(shunned))

    def _follow(self, first: tuple[Lead, ...]) -> tuple[set[Reach], set[int]]:
        """Every reach that a token can end in, and the doubtful tokens."""
        parts: set[Reach] = set()
        doubtful: set[int] = set()
        visited: set[tuple[Row, Frontier, bool]] = set()
        pending = [(first, False)]
        while pending:
            leads, past_distinct = pending.pop()
            ended: dict[Frontier, list[Ending]] = defaultdict(list)
            for item, reach in leads:
                if len(reach.inside):
                    parts.add(reach)
                if reach.exits is not None:
                    ended[reach.exits].append((item, b""))
            for frontier, endings in ended.items():
                row = self.parser.after(tuple(endings))
                past = past_distinct or any(item.lexeme.taken is not None for item, _ in endings)
                if (row, frontier, past) in visited:
                    continue
                visited.add((row, frontier, past))
                threads = [one for one in row.threads if one[0].lexeme.automaton.first_bytes & frontier.next_bytes]
                pending.append((tuple([self._lead(thread, frontier) for thread in threads]), past))
                if past:
                    doubtful.update(*(self._finishers(item, frontier) for item, *_ in threads))
        return parts, doubtful

    def _finishers(self, item: Item, start: Frontier) -> list[int]:
        """The tokens that hold a whole distinct lexeme from `start` on."""
        if item.lexeme.taken is None:
            return []
        endings = self.reaches.endings(item.lexeme, self.reaches.situation(item.lexeme, 0, 0), start)
        return [token for nodes in endings.values() for node in nodes for token in self.trie.tokens_from(node).tolist()]

    def _union(self, parts: frozenset[Reach]) -> Bits:
        bits = self._unions.get(parts)
        if bits is None:
            bits = self._unions[parts] = self.reaches.union(parts)
            bits.flags.writeable = False
            self._size += _BYTES_PER_ENTRY + bits.nbytes + 40 * len(parts)
        return bits


_BY_VOCABULARY: WeakKeyDictionary[Vocabulary, Masks] = WeakKeyDictionary()
