"""Models what llguidance's lexer does with the terminals that the parser expects at one point.

It runs them side by side for as long as any can read the next byte, and never goes back. Those that match the whole of
that text have been read. A lazy terminal ends the run at its first match, and ignored text wins a tie.

With `IF: "if"`, `NAME: /[a-z]+/`, `INT: /[0-9]+/` and `FLOAT: /[0-9]+[.][0-9]+/` all expected:

    after   it has read   unless the next byte is
    i       NAME          a-z
    if      IF and NAME   a-z, with which NAME goes on      so rivals[IF][NAME] holds a-z
    12      INT           0-9 or ".", for FLOAT             so rivals[INT][FLOAT] holds "."
    12.     nothing

So `start: INT "." "x" | FLOAT` does not accept `12.x`: once FLOAT has read the point, the lexer cannot go back to INT.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import lru_cache, reduce
from operator import or_
from typing import NamedTuple, TypeVar

from compiler_service import limits
from compiler_service.automata import charset, dfa
from compiler_service.automata.charset import CharSet
from compiler_service.automata.dfa import Dfa
from compiler_service.automata.graph import explore
from compiler_service.frontends.guidance.terminals import TextTerminal
from compiler_service.rules.neighbours import NO_BYTE

# What may come next is a set of bytes, as the bits of an integer, with `NO_BYTE` and one bit more.
ALWAYS = 1 << 257  # A rival that wins before the next byte is seen takes this, which every set of what follows has.

_STARTS = [*range(0x80), *range(0x80, 0x800, 0x40), 0x800, *range(0x1000, 0x10000, 0x1000), 0x10000]
_STARTS += range(0x40000, 0x110000, 0x40000)  # The first character with each first byte.
_FIRST_BYTES = [*range(0x80), *range(0xC2, 0xF5)]

_Key = TypeVar("_Key", bound=Hashable)
_State = tuple[tuple[int, int], ...]  # The terminals that are still running, each with its own state.


class Ending(NamedTuple):
    """A point at which terminals have been read, unless the next byte is one with which some terminal `goes_on`."""

    read: frozenset[int]
    goes_on: Mapping[int, int]

    def banned(self, *, but: int | None = None) -> int:
        """Return the bytes before which the lexer does not end here, leaving out the terminal `but`."""
        return reduce(or_, (onward for number, onward in self.goes_on.items() if number != but), 0)


class Lexer:
    """The product automaton of some terminals, with the points at which each is read.

    `rivals[a][b]` holds the bytes before which `a` would end, were it not for `b`.
    """

    def __init__(self, terminals: Mapping[int, TextTerminal]) -> None:
        self.terminals = terminals
        owners = [(number, at) for number, text in terminals.items() for at in range(len(text.band.texts.classes))]
        classes = charset.partition([terminals[number].band.texts.classes[at] for number, at in owners])
        self._classes = list(classes.values())
        self._finer: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, holders in enumerate(classes):
            for holder in holders:
                self._finer[owners[holder]].append(index)
        start: _State = ()
        states, self._rows = explore(start, self._moves, limits.DFA_STATES)
        self.rivals: dict[int, dict[int, int]] = {number: defaultdict(int) for number in terminals}
        self.endings: dict[int, dict[int, Ending]] = {number: {} for number in terminals}  # By the lexer's state.
        for at, state in enumerate(states):
            self._note(at, state)
        self.outcomes = dict.fromkeys(one.read for endings in self.endings.values() for one in endings.values())

    def texts(self, number: int, key: Callable[[Ending], _Key]) -> dict[_Key, Dfa]:
        """Return the texts on which a terminal is read, grouped by the `key` of their endings."""
        groups = defaultdict(set)
        for state, ending in self.endings[number].items():
            groups[key(ending)].add(state)
        rows = self._rows.__getitem__
        return {name: dfa.build(self._classes, 0, rows, states.__contains__) for name, states in groups.items()}

    def _moves(self, state: _State) -> Iterator[tuple[int, _State]]:
        """Yield a state's moves, by class of characters.

        The empty state starts, so that an empty match is no ending.
        """
        onward = defaultdict(list)
        if not any(self.terminals[number].is_lazy for number in self._matching(state)):
            for number, at in state or ((number, 0) for number in self.terminals):
                for own, target in self.terminals[number].band.texts.moves[at].items():
                    for index in self._finer[number, own]:
                        onward[index].append((number, target))
        limits.spend(4 + sum(map(len, onward.values())))
        return ((index, tuple(targets)) for index, targets in sorted(onward.items()))

    def _matching(self, state: _State) -> list[int]:
        return [number for number, at in state if at in self.terminals[number].band.texts.finals]

    def _note(self, at: int, state: _State) -> None:
        """Record which terminals are read in a state, and which rivals they meet there."""
        terminals, matching = self.terminals, self._matching(state)
        lazy = [number for number in matching if terminals[number].is_lazy]
        read = frozenset(lazy or [number for number in matching if terminals[number].is_ignored] or matching)
        if not read:
            return
        goes_on = {} if lazy else {number: next_bytes(terminals[number].band.texts, own) for number, own in state}
        limits.spend(len(read) * len(state))
        for number in read:
            self.endings[number][at] = Ending(read, goes_on)
            for rival, onward in goes_on.items():
                if more := onward & ~goes_on[number]:
                    self.rivals[number][rival] |= more
            for loser in (one for one, _ in state if one not in read and (lazy or one in matching)):
                self.rivals[loser][number] |= ALWAYS


def next_bytes(texts: Dfa, state: int = 0) -> int:
    """Return the bytes that an automaton can read next in a state, as bits."""
    return reduce(or_, (_first_bytes(texts)[index] for index in texts.moves[state]), 0)


@lru_cache(maxsize=512)
def not_before(banned: int) -> Dfa:
    """Return the automaton of the texts that start with none of the `banned` bytes. `NO_BYTE` bans the empty text."""
    spans = zip(_FIRST_BYTES, _STARTS, [*_STARTS[1:], 0x110000], strict=True)
    allowed = charset.union((low, end - 1) for byte, low, end in spans if not banned >> byte & 1)
    classes = [chars for chars in (allowed, charset.complement(allowed)) if chars]

    def moves(has_begun: bool) -> list[tuple[int, bool]]:
        return [(index, True) for index, chars in enumerate(classes) if has_begun or chars is allowed]

    return dfa.build(classes, False, moves, lambda has_begun: has_begun or not banned & NO_BYTE)


@lru_cache(maxsize=512)
def _first_bytes(texts: Dfa) -> list[int]:
    return [_leading(chars) for chars in texts.classes]


def _leading(chars: CharSet) -> int:
    bytes_of = ([_FIRST_BYTES[bisect_right(_STARTS, point) - 1] for point in span] for span in chars)
    return reduce(or_, ((2 << high) - (1 << low) for low, high in bytes_of), 0)
