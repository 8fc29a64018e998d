"""Represents languages whose lengths are counted outside their automata, so that a larger bound adds no state.

A *band* is the texts of an automaton that have a length in some range, and becomes one lexeme. A list of bands is their
union, and such lists are closed under intersection and complement.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise

from compiler_service.automata import dfa
from compiler_service.automata.dfa import ANY_TEXT, NO_TEXT, Dfa
from guiderail_shared.grammar.bounds import UNBOUNDED


@dataclass(frozen=True)
class Band:
    """The texts of an automaton that have between `least` and `most` characters."""

    texts: Dfa
    least: int = 0
    most: int = UNBOUNDED
    followed_by: Dfa | None = None  # In a lexer: it must accept all of the text after a match.

    def matches(self, text: str) -> bool:
        return self.least <= len(text) <= self.most and self.texts.matches(text)


def intersection(left: Sequence[Band], right: Sequence[Band]) -> list[Band]:
    met = (
        Band(dfa.intersection(ours.texts, theirs.texts), least, most)
        for ours in left
        for theirs in right
        if (least := max(ours.least, theirs.least)) <= (most := min(ours.most, theirs.most))
    )
    kept = [band for band in met if band.texts.finals]
    # Products would multiply from one intersection to the next, while ranges only add up.
    return kept if len(kept) <= len(left) + len(right) else [band for band in _by_length(kept) if band.texts.finals]


def complement(bands: Sequence[Band]) -> list[Band]:
    others = (Band(dfa.difference(ANY_TEXT, band.texts), band.least, band.most) for band in _by_length(bands))
    return [band for band in others if band.texts.finals]


def _by_length(bands: Sequence[Band]) -> list[Band]:
    """Regroup the same texts into bands whose ranges cover every length once."""
    cuts = sorted({0, UNBOUNDED + 1, *(band.least for band in bands), *(band.most + 1 for band in bands)})
    covering = ([band.texts for band in bands if band.least <= cut <= band.most] or [NO_TEXT] for cut in cuts)
    return [
        Band(reduce(dfa.union, texts), least, end - 1)
        for (least, end), texts in zip(pairwise(cuts), covering, strict=False)
    ]
