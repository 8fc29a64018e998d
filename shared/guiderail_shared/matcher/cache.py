"""Caches the masks and states of all grammars over one vocabulary, within a limit in bytes.

A grammar's states go when its snapshot and matchers do. Past the limit everything goes, and what is in use is rebuilt.
"""

from functools import partial
from itertools import count
from weakref import WeakKeyDictionary, WeakValueDictionary

from guiderail_shared.closing.pieces import ClosingPieces
from guiderail_shared.grammar.snapshot import Snapshot, SnapshotError
from guiderail_shared.masks.builder import MaskBuilder
from guiderail_shared.matcher.intent import Intents
from guiderail_shared.matcher.states import GrammarStates
from guiderail_shared.tokens.token_sets import lacking
from guiderail_shared.tokens.vocabulary import Vocabulary

CHECK_EVERY = 256  # misses


class GrammarCache:
    """What grammars over one vocabulary share, and the states of each snapshot in use. `limit` bounds their bytes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.limit = 256 << 20
        self.size = 0  # At the last check.
        self.generation = 0  # How often it has been emptied.
        self.masks = MaskBuilder(vocabulary)
        self.pieces = ClosingPieces(self.masks.trie)
        self.intents = Intents(self.masks)
        self._by_snapshot: WeakKeyDictionary[Snapshot, GrammarStates] = WeakKeyDictionary()
        self._serials = count()
        self._live: WeakValueDictionary[int, GrammarStates] = WeakValueDictionary()
        # Thousands of grammars may be idle, so a check measures only those that have changed since the last.
        self._sizes: dict[int, int] = {}
        self._resized: set[int] = set()
        self._misses = 0

    @staticmethod
    def of(vocabulary: Vocabulary) -> "GrammarCache":
        """Return the vocabulary's one cache, which is made on first use."""
        if vocabulary not in _BY_VOCABULARY:
            _BY_VOCABULARY[vocabulary] = GrammarCache(vocabulary)
        return _BY_VOCABULARY[vocabulary]

    def states(self, snapshot: Snapshot, vocabulary: Vocabulary) -> GrammarStates:
        """Return a snapshot's states, adopting its warm masks on first use.

        Raises `SnapshotError` if it is unfit for the vocabulary.
        """
        states = self._by_snapshot.get(snapshot)
        if states is None:
            if missing := lacking(vocabulary, snapshot.special_names):
                raise SnapshotError(f"the vocabulary {missing}")
            self.count_miss()
            try:
                for warm in snapshot.warm.get(vocabulary.fingerprint, ()):
                    self.masks.reaches.adopt(*warm)
            except ValueError as error:
                raise SnapshotError(str(error)) from None
            serial = next(self._serials)
            states = GrammarStates(snapshot, vocabulary, self.masks, self.pieces, partial(self._resized.add, serial))
            self._by_snapshot[snapshot] = self._live[serial] = states
        return states

    def count_miss(self) -> None:
        """Note that something had to be computed.

        Every so often, measure the cache, and empty it if it is past its limit.
        """
        self._misses += 1
        if self._misses % CHECK_EVERY == 0:
            self.size = self._measure()
            if self.size > self.limit:
                self.size, self.generation = 0, self.generation + 1
                self.masks.forget()
                self.pieces.forget()
                self.intents.forget()
                for states in list(self._live.values()):
                    states.forget()

    def _measure(self) -> int:
        while self._resized:
            serial = self._resized.pop()
            if states := self._live.get(serial):
                self._sizes[serial] = states.size
            else:
                self._sizes.pop(serial, None)
        return self.masks.size + self.pieces.size + self.intents.size + sum(self._sizes.values())


_BY_VOCABULARY: WeakKeyDictionary[Vocabulary, GrammarCache] = WeakKeyDictionary()
