"""Gives a banned token's probability to the allowed token that the model meant by it.

The sampler picks under a mask that is *widened* by each banned token whose meaning is known. If it picks one, the reply
gets what that token stands for, so the probabilities add up exactly, and a likeliest token that is allowed still wins.

    after             the model wants    it stands for
    {"city": "Lima    ",                 "}     Its allowed start, or the likeliest ending that begins with that
    {"width": 40      ,                  }      The likeliest allowed token that ends the value
    "Main             " street"          " st"  As much as `maxLength` has room for

A start counts only if it is more than whitespace and splits no word: `Based` is no vote for the choice `B`.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from guiderail_shared.jit import Bits
from guiderail_shared.masks import walk
from guiderail_shared.masks.builder import Mask
from guiderail_shared.matcher.intent import CLOSERS, SPECIAL, STOP, Intent
from guiderail_shared.tokens.vocabulary import Vocabulary

_PIECE = re.compile(rb"[A-Za-z\x80-\xff]+|[0-9]+|\S")  # A word, a number or a mark.
_CACHE_BYTES = 32 << 20


class Redirect(NamedTuple):
    """The widened mask of one state, and what it takes to map a sample back to an allowed token."""

    mask: Mask  # The allowed tokens, and the banned ones that stand for one of those.
    endings: Mask  # The allowed tokens that end the value, or all of them if none does.
    intent: Intent


class Redirects:
    """Widens masks, for all grammars over one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._texts = vocabulary.tokens
        self._ids = {text: token for token, text in enumerate(self._texts) if text}
        groups = np.array([text[0] if text else SPECIAL for text in self._texts])
        groups[list(vocabulary.stop_tokens)] = STOP
        self._groups = np.zeros((SPECIAL + 1, (len(groups) + 31) // 32), np.uint32)
        for group, bits in enumerate(self._groups):
            walk.allow(bits, np.flatnonzero(groups == group).astype(np.int32).tobytes())
        # Whatever starts with an allowed text is allowed that far, so a token's shortest start speaks for all of them.
        pairs = [(token, start) for text, token in self._ids.items() for start in islice(self._starts_of(text), 1)]
        self._tokens, self._starts = np.array(pairs, np.int32).reshape(-1, 2).T
        self._members = lru_cache(maxsize=256)(self._union)
        # Holding a mask keeps its words alive, and so their identity unique.
        self._widened: LRUCache[object, tuple[Redirect | None, Mask]] = LRUCache(
            _CACHE_BYTES, lambda entry: 1_000 + 3 * entry[1].many.nbytes + len(entry[1].few)
        )

    def of(self, mask: Mask, intent: Intent) -> Redirect | None:
        """Widen a mask by the banned tokens that stand for an allowed one. Returns None if there are none."""
        key = id(mask.many), mask.few, intent
        try:
            return self._widened[key][0]  # `get` would look the key up twice.
        except KeyError:
            redirect = self._widen(mask, intent)
        self._widened[key] = redirect, mask
        return redirect

    def candidates(self, token: int, intent: Intent) -> list[int]:
        """List what a banned token may stand for, best first: its starts, or for a stop or a bracket, closers."""
        text = self._texts[token]
        if starts := list(self._starts_of(text, anywhere=bool(intent.overflows))):
            return starts[::-1]
        closers = (bytes([byte]) for byte in CLOSERS if intent.enders >> byte & 1 and text in CLOSERS)
        return [self._ids[closer] for closer in closers if closer in self._ids]

    def _starts_of(self, text: bytes, *, anywhere: bool = False) -> Iterator[int]:
        """Yield the shorter tokens that a text starts with, shortest first. `anywhere` lets them split a word."""
        first = len(text) - len(text.lstrip()) + 1
        for end in range(first, len(text)) if anywhere else (piece.end() for piece in _PIECE.finditer(text)):
            is_whole = text[end - 1 : end] != b"\\"  # A backslash would make the model pick an escape it never meant.
            if end < len(text) and is_whole and (start := self._ids.get(text[:end])) is not None:
                yield start

    def _widen(self, mask: Mask, intent: Intent) -> Redirect | None:
        allowed = mask.many.copy()
        walk.allow(allowed, mask.few)
        endings = allowed & self._members(intent.enders)
        can_end = endings.any()
        wide = allowed | self._members(intent.voters if can_end else 0)
        walk.allow(wide, self._tokens[allowed[self._starts >> 5] >> (self._starts & 31) & 1 == 1].tobytes())
        for reach in intent.overflows:
            walk.allow(wide, reach.few)
            if reach.many is not None:
                wide |= reach.many
        if not allowed.any() or np.array_equal(wide, allowed):
            return None
        return Redirect(Mask(wide, b""), Mask(endings, b"") if can_end else mask, intent)

    def _union(self, groups: int) -> Bits:
        bits: Bits = np.bitwise_or.reduce(self._groups[[one for one in range(SPECIAL + 1) if groups >> one & 1]])
        return bits
