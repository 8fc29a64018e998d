"""A nondeterministic automaton under construction, and the subset construction that finishes it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import Flag, auto

from compiler_service import limits
from compiler_service.automata import charset, dfa
from compiler_service.automata.charset import CharSet


class Anchor(Flag):
    NONE = 0
    START = auto()
    END = auto()


class Nfa:
    """State 0 starts."""

    def __init__(self) -> None:
        self._sets: dict[CharSet, int] = {}
        self._reads: list[list[tuple[int, int]]] = [[]]
        self._skips: list[list[int]] = [[]]
        self._anchors: dict[int, list[tuple[Anchor, int]]] = defaultdict(list)
        self._work = 0

    def state(self) -> int:
        limits.NFA_STATES.check(len(self._reads))
        self._reads.append([])
        self._skips.append([])
        return len(self._reads) - 1

    def read(self, source: int, chars: CharSet, target: int) -> None:
        self._reads[source].append((self._sets.setdefault(chars, len(self._sets)), target))

    def skip(self, source: int, target: int) -> None:
        self._skips[source].append(target)

    def anchor(self, source: int, anchor: Anchor, target: int) -> None:
        """A skip that is open only at the start, or only at the end, of the text."""
        self._anchors[source].append((anchor, target))

    def determinize(self, final: int) -> dfa.Dfa:
        classes = charset.partition(list(self._sets))
        classes_in = defaultdict(list)
        for index, holders in enumerate(classes):
            for holder in holders:
                classes_in[holder].append(index)
        absorbing = (self._sets.get(charset.EVERYTHING), final) in self._reads[final]

        def settle(states: Iterable[int], at: Anchor) -> tuple[frozenset[int], Anchor]:
            closed = self._closure(states, at)
            # Once a search has matched, other partial matches no longer matter, and would multiply the states.
            return frozenset({final} if absorbing and final in closed else closed), at

        def moves(subset: tuple[frozenset[int], Anchor]) -> Iterator[tuple[int, tuple[frozenset[int], Anchor]]]:
            targets = defaultdict(list)
            for state in subset[0]:
                for chars, target in self._reads[state]:
                    for index in classes_in[chars]:
                        targets[index].append(target)
            return ((index, settle(states, Anchor.NONE)) for index, states in targets.items())

        return dfa.build(
            list(classes.values()),
            settle([0], Anchor.START),
            moves,
            lambda subset: final in self._closure(subset[0], subset[1] | Anchor.END),
        )

    def _closure(self, states: Iterable[int], at: Anchor) -> set[int]:
        found = set(states)
        pending = list(found)
        while pending:
            state = pending.pop()
            targets = self._skips[state]
            if state in self._anchors:
                targets = targets + [target for anchor, target in self._anchors[state] if anchor in at]
            for target in targets:
                if target not in found:
                    found.add(target)
                    pending.append(target)
        self._work += len(found)
        limits.DFA_WORK.check(self._work)
        return found
