"""A nondeterministic automaton under construction. A state's skips are in the order that a backtracker tries them."""

from typing import NamedTuple

from compiler_service import limits
from compiler_service.automata.charset import EVERYTHING, CharSet
from compiler_service.automata.dfa import Dfa


class Ahead(NamedTuple):
    """Open if all the remaining text is accepted: by one automaton at the start of the text, by another elsewhere."""

    at_start: Dfa
    elsewhere: Dfa


class Behind(NamedTuple):
    """Open if all of the text so far is accepted, which in a lexer its last `width` characters decide."""

    dfa: Dfa
    width: int


class AtStart:
    """Open before the first character."""


Guard = Ahead | Behind | AtStart | None


class Nfa:
    """State 0 starts."""

    def __init__(self) -> None:
        self.sets: dict[CharSet, int] = {}
        self.reads: list[tuple[int, int] | None] = [None]  # The index of a set, and a target.
        self.skips: list[list[tuple[Guard, int]]] = [[]]

    def state(self) -> int:
        limits.NFA_STATES.check(len(self.reads))
        limits.spend(3)
        self.reads.append(None)
        self.skips.append([])
        return len(self.reads) - 1

    def sink(self) -> int:
        """A state that stays where it is, whatever comes."""
        state = self.state()
        self.read(state, EVERYTHING, state)
        return state

    def read(self, source: int, chars: CharSet, target: int) -> None:
        assert self.reads[source] is None
        self.reads[source] = self.sets.setdefault(chars, len(self.sets)), target

    def embed(self, source: int, texts: Dfa, target: int) -> None:
        """Read any text of an automaton."""
        states = [self.state() for _ in texts.moves]
        self.skip(source, states[0])
        for state, moves in zip(states, texts.moves, strict=True):
            for index, onward in moves.items():
                self.skip(state, reader := self.state())
                self.read(reader, texts.classes[index], states[onward])
        for final in texts.finals:
            self.skip(states[final], target)

    def skip(self, source: int, target: int, guard: Guard = None) -> None:
        self.skips[source].append((guard, target))
