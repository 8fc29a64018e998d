"""Lowers a terminal to the one match that `re.match` returns, with large repeats counted and not written out.

If each part of a regex takes its own first match and the whole succeeds, that is the whole's first match. So a terminal
is cut into pieces wherever no part would have to give characters back to the next. Otherwise it is written out.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from compiler_service.automata import charset, dfa
from compiler_service.automata.bands import Band
from compiler_service.automata.charset import CharSet
from compiler_service.automata.dfa import ANY_TEXT, NO_TEXT, Dfa
from compiler_service.errors import GrammarError
from compiler_service.frontends.regex import repeats
from compiler_service.frontends.regex.counted import cut
from compiler_service.frontends.regex.lower import first_matches, full_matches
from compiler_service.frontends.regex.pieces import Chain, Loop, Piece, Union, non_empty
from compiler_service.frontends.regex.reader import read_regex
from compiler_service.frontends.regex.tree import Branch, Nodes, Repeat, has_assertion, width
from guiderail_shared.grammar.bounds import UNBOUNDED

NARROWED = (
    "a large repeat may have to give characters back to what follows it, so the terminal ends only where it would"
    " without that upper bound"
)


class Terminal(NamedTuple):
    pieces: tuple[Piece, ...]  # Alternatives.
    is_exact: bool  # If not, `NARROWED` says what was given up.


@lru_cache(maxsize=512)
def terminal(source: str) -> Terminal:
    """Return the pieces that read a regex's first match, each with the limit on what may follow it."""
    nodes = read_regex(source, stands_alone=False)
    if not width(nodes)[0]:
        raise GrammarError("a terminal must not match the empty text")
    with suppress(_BacktrackingError):
        cutter = _Cutter()
        return Terminal(cutter.first(nodes, ANY_TEXT).parts, cutter.is_exact)
    return Terminal(tuple(_written_out(nodes, ANY_TEXT)), is_exact=True)


class _BacktrackingError(Exception):
    """The regex cannot be cut here."""


class _Cutter:
    """Cuts a terminal into pieces around its large repeats, or raises `_BacktrackingError`.

    Each method gives the first matches that are not empty and that are followed by a text of `then`.
    """

    def __init__(self) -> None:
        self.is_exact = True

    def first(self, nodes: Nodes, then: Dfa) -> Union:
        if not repeats.has_large(nodes):
            parts: Iterable[Piece] = map(non_empty, _written_out(nodes, then))
        elif counted := repeats.as_counted_repeat(nodes):
            parts = map(non_empty, self._counted(counted, then))
        elif has_assertion(nodes):
            raise _BacktrackingError
        elif len(nodes) > 1:
            head = next(repeats.segments(nodes))
            parts = self._chain(head, nodes[len(head) :], then)
        elif isinstance(node := nodes[0], Repeat):
            parts = self._loop(node, then)
        else:
            assert isinstance(node, Branch)
            parts = self._branch(node, then)
        return Union(tuple(parts))

    def _counted(self, counted: repeats.CountedRepeat, then: Dfa) -> list[Band]:
        """Count the one large repeat by length.

        A first match of the unbounded regex that keeps the bounds is the bounded one's too.
        """
        before, repeat, after = counted
        least, most = counted.lengths
        if repeat.is_lazy and repeat.least < repeat.most:  # It stops as early as it may, so its lower bound stays.
            unbounded = _written_out((*before, replace(repeat, most=UNBOUNDED), *after), then)
            return [replace(band, most=most) for band in unbounded]
        nodes = (*before, replace(repeats.without_bounds(repeat), is_lazy=False), *after)
        bands = [replace(band, least=least, most=most) for band in _written_out(nodes, then)]
        if most == UNBOUNDED or all(band.followed_by is then for band in bands):
            return bands
        if has_assertion(nodes):
            self.is_exact = False
            return bands
        self.is_exact &= least == most or not after
        shorter = [replace(band, most=most - 1) for band in bands if least < most]
        return [*shorter, Band(full_matches(nodes), most, most, then)]  # At the bound, it ends whatever follows.

    def _chain(self, head: Nodes, rest: Nodes, then: Dfa) -> list[Piece]:
        if width(rest)[0]:
            _require_disjoint(_extensions(head), _first_chars(rest))  # Then only the head's longest match can go on.
            return [Chain((cut(head), self.first(rest, then)))]
        tail = self.first(rest, then)
        alone = self.first(head, dfa.intersection(then, _skipping(rest)))
        parts: list[Piece] = [Chain((self.first(head, ANY_TEXT), tail)), alone]
        if width(head)[0]:
            return parts
        _require_disjoint(_first_chars(head), _first_chars(rest))
        return [*parts, tail]

    def _loop(self, repeat: Repeat, then: Dfa) -> list[Piece]:
        body, least, most = repeat.body, repeat.least, repeat.most
        if (repeat.is_lazy and least < most) or not width(body)[0]:
            raise _BacktrackingError
        if least > 1:
            _require_disjoint(_extensions(body), _first_chars(body))
        each, parts = self.first(body, ANY_TEXT), list[Piece]()
        if max(least, 1) < most:
            last = self.first(body, dfa.intersection(then, _skipping((Repeat(body, 0, 1),))))
            parts.append(Chain((Loop(each, max(least - 1, 0), most if most == UNBOUNDED else most - 2), last)))
        if 0 < most < UNBOUNDED:
            parts.append(Chain((Loop(each, most - 1, most - 1), self.first(body, then))))
        return parts

    def _branch(self, branch: Branch, then: Dfa) -> list[Piece]:
        if not all(width(option)[0] for option in branch.options[:-1]):
            raise _BacktrackingError
        large = [option for option in branch.options if repeats.has_large(option)]
        small = tuple(option for option in branch.options if option not in large)
        options = large + [(Branch(small),)] * bool(small)
        for ours, theirs in combinations(map(_first_chars, options), 2):
            _require_disjoint(ours, theirs)
        return [self.first(option, then) for option in options]


def _written_out(nodes: Nodes, then: Dfa) -> list[Band]:
    return [
        Band(texts, followed_by=then if rest.certain == 0 else dfa.intersection(then, rest))
        for texts, rest in first_matches(nodes)
    ]


def _unbounded(nodes: Nodes) -> Nodes:
    return repeats.with_large_repeats(nodes, repeats.without_bounds)


def _skipping(nodes: Nodes) -> Dfa:
    """Return the texts on which the first match is empty."""
    return next((rest for texts, rest in first_matches(_unbounded(nodes)) if 0 in texts.finals), NO_TEXT)


def _first_chars(nodes: Nodes) -> CharSet:
    """Return the characters with which a match can begin."""
    return _read_in(full_matches(_unbounded(nodes)), [0])


def _extensions(nodes: Nodes) -> CharSet:
    """Return the characters with which one match can go on to a longer one."""
    texts = full_matches(_unbounded(nodes))
    return _read_in(texts, texts.finals)


def _read_in(texts: Dfa, states: Iterable[int]) -> CharSet:
    indexes = {index for state in states for index in texts.moves[state]}
    return charset.union(span for index in indexes for span in texts.classes[index])


def _require_disjoint(ours: CharSet, theirs: CharSet) -> None:
    if charset.intersection(ours, theirs):
        raise _BacktrackingError
