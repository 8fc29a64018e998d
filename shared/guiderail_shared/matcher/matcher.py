"""Follows one reply through a snapshot, token by token.

It owns only a pointer to a shared state, so `copy.copy` forks it cheaply, and keeping a copy is how to roll back.
"""

import numpy as np

from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.jit import Bits
from guiderail_shared.masks import walk
from guiderail_shared.masks.builder import Mask
from guiderail_shared.matcher.cache import GrammarCache
from guiderail_shared.tokens.vocabulary import Vocabulary


class BannedTokenError(ValueError):
    """The grammar does not allow this token here."""


class Matcher:
    """Tells which tokens a grammar allows next, and moves past those that are chosen."""

    def __init__(self, snapshot: Snapshot, vocabulary: Vocabulary) -> None:
        self._cache = GrammarCache.of(vocabulary)
        self._states = self._cache.states(snapshot, vocabulary)
        self._state = self._states.start()
        self._buffers: tuple[Bits, Bits] | None = None  # Its mask words, and a read-only view of them.
        self._filled: Mask | None = None

    def __copy__(self) -> "Matcher":
        fork = object.__new__(Matcher)
        fork.__dict__.update(self.__dict__, _buffers=None, _filled=None)
        return fork

    @property
    def is_complete(self) -> bool:
        """Whether the text may end here."""
        return self._state.row.complete

    @property
    def is_finished(self) -> bool:
        """Whether the text must end here."""
        return self._state.is_finished

    def mask(self) -> Bits:
        """Return the allowed tokens, as read-only words that are valid until the next call.

        Token `t` is allowed if `bits[t >> 5] >> (t & 31) & 1`.
        """
        mask = self._state.mask
        if mask is None:
            mask = self._states.mask(self._state)
            self._cache.count_miss()
        if self._buffers is None:
            bits = np.empty_like(mask.many)
            self._buffers = bits, np.frombuffer(bits.data.toreadonly(), np.uint32)
        if mask is not self._filled:
            walk.fill(self._buffers[0], mask.many, mask.few)
            self._filled = mask
        return self._buffers[1]

    def accept(self, token_id: int) -> None:
        """Move past a token. A banned one raises and changes nothing."""
        state = self._state.onward.get(token_id)
        if state is None:
            state = self._states.after(self._state, token_id)
            self._cache.count_miss()
            if state is None:
                raise BannedTokenError(f"the grammar does not allow token {token_id} here")
        self._state = state
