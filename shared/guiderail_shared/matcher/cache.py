"""Caches the masks and states of all grammars over one vocabulary, within a limit in bytes.

A grammar's states go when its snapshot and matchers do. Past the limit everything goes, and what is in use is rebuilt.
"""

from weakref import WeakKeyDictionary, WeakSet

from guiderail_shared.grammar.snapshot import Snapshot, SnapshotError
from guiderail_shared.masks.builder import MaskBuilder
from guiderail_shared.matcher.states import GrammarStates
from guiderail_shared.tokens.token_sets import lacking
from guiderail_shared.tokens.vocabulary import Vocabulary

CHECK_EVERY = 256  # misses


class GrammarCache:
    """One vocabulary's mask builder, and the states of each snapshot in use. `limit` bounds their bytes."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.limit = 256 << 20
        self.size = 0  # At the last check.
        self.generation = 0  # How often it has been emptied.
        self.masks = MaskBuilder(vocabulary)
        self._by_snapshot: WeakKeyDictionary[Snapshot, GrammarStates] = WeakKeyDictionary()
        self._live: WeakSet[GrammarStates] = WeakSet()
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
            try:
                for warm in snapshot.warm.get(vocabulary.fingerprint, ()):
                    self.masks.reaches.adopt(*warm)
            except ValueError as error:
                raise SnapshotError(str(error)) from None
            states = self._by_snapshot[snapshot] = GrammarStates(snapshot, vocabulary, self.masks)
            self._live.add(states)
        return states

    def count_miss(self) -> None:
        """Note that something had to be computed.

        Every so often, measure the cache, and empty it if it is past its limit.
        """
        self._misses += 1
        if self._misses % CHECK_EVERY == 0:
            self.size = self.masks.size + sum(states.size for states in self._live)
            if self.size > self.limit:
                self.size, self.generation = 0, self.generation + 1
                self.masks.forget()
                for states in self._live:
                    states.forget()


_BY_VOCABULARY: WeakKeyDictionary[Vocabulary, GrammarCache] = WeakKeyDictionary()
