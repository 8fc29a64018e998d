"""Builds a nondeterministic automaton. A state's *skips*, or ε-moves, are in the order a backtracker tries them."""

from typing import NamedTuple

from compiler_service import limits
from compiler_service.automata.charset import EVERYTHING, CharSet
from compiler_service.automata.dfa import Dfa


class Ahead(NamedTuple):
    """A lookahead. All the remaining text must be accepted: by one automaton at the text's start, else by the other."""

    at_start: Dfa
    elsewhere: Dfa


class Behind(NamedTuple):
    """A lookbehind. All of the text so far must be accepted, which in a lexer its last `width` characters decide."""

    dfa: Dfa
    width: int


class AtStart:
    """An anchor that holds only before the first character."""


Guard = Ahead | Behind | AtStart | None


class Nfa:
    """An automaton under construction. State 0 starts. A state has at most one move that reads, and any skips."""

    def __init__(self) -> None:
        self.sets: dict[CharSet, int] = {}
        self.reads: list[tuple[int, int] | None] = [None]  # The index of a set, and a target.
        self.skips: list[list[tuple[Guard, int]]] = [[]]

    def state(self) -> int:
        """Add a state, and return its number."""
        limits.NFA_STATES.check(len(self.reads))
        limits.spend(3)
        self.reads.append(None)
        self.skips.append([])
        return len(self.reads) - 1

    def sink(self) -> int:
        """Add a state that loops on every character."""
        state = self.state()
        self.read(state, EVERYTHING, state)
        return state

    def read(self, source: int, chars: CharSet, target: int) -> None:
        """Add the move that reads one of these characters."""
        assert self.reads[source] is None
        self.reads[source] = self.sets.setdefault(chars, len(self.sets)), target

    def embed(self, source: int, texts: Dfa, target: int) -> None:
        """Copy an automaton in, so that any of its texts leads from `source` to `target`."""
        states = [self.state() for _ in texts.moves]
        self.skip(source, states[0])
        for state, moves in zip(states, texts.moves, strict=True):
            for index, onward in moves.items():
                self.skip(state, reader := self.state())
                self.read(reader, texts.classes[index], states[onward])
        for final in texts.finals:
            self.skip(states[final], target)

    def skip(self, source: int, target: int, guard: Guard = None) -> None:
        """Add a move that reads nothing. It is taken only where its guard holds, and after the skips added before."""
        self.skips[source].append((guard, target))
