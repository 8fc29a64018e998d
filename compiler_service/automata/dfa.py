"""Builds and combines deterministic automata over characters.

Each is minimal and has no dead state, except the start of an empty one.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeVar

from compiler_service import limits
from compiler_service.automata import charset
from compiler_service.automata.charset import CharSet
from compiler_service.automata.graph import explore, reachable

_State = TypeVar("_State", bound=Hashable)
_STATE_STEPS = 10  # What a state costs to find, minimise and renumber, beside its moves.


@dataclass(frozen=True, eq=False)
class Dfa:
    """An automaton that starts in state 0. `moves[state]` maps the index of a character class to the next state."""

    classes: tuple[CharSet, ...]
    moves: tuple[dict[int, int], ...]
    finals: frozenset[int]

    def matches(self, text: str) -> bool:
        return len(text) in self.prefixes(text)

    def prefixes(self, text: str) -> Iterator[int]:
        """Yield the length of each prefix of the text that it accepts."""
        state: int | None = 0
        for length in range(len(text) + 1):
            if state in self.finals:
                yield length
            if state is None or length == len(text):
                break
            point = ord(text[length])
            state = next((target for low, high, target in self.ranges(state) if low <= point <= high), None)

    @cached_property
    def certain(self) -> int | None:
        """The state from which every text is accepted, if there is one."""
        loops = (state for state in self.finals if set(self.moves[state].values()) == {state})
        return next(
            (state for state in loops if tuple(span[:2] for span in self.ranges(state)) == charset.EVERYTHING), None
        )

    @cached_property
    def shortest(self) -> int:
        """The length of its shortest text, or 0 if it has none."""
        lengths = {0: 0}
        for state, moves in enumerate(self.moves):  # They are numbered breadth first.
            for target in moves.values():
                lengths.setdefault(target, lengths[state] + 1)
        return min((lengths[state] for state in self.finals), default=0)

    def ranges(self, state: int) -> list[tuple[int, int, int]]:
        """Return a state's moves as sorted character ranges with their targets."""
        moves = self.moves[state].items()
        merged: list[tuple[int, int, int]] = []
        for low, high, target in sorted((*span, target) for index, target in moves for span in self.classes[index]):
            joins = merged and merged[-1][1:] == (low - 1, target)
            merged.append((merged.pop()[0] if joins else low, high, target))
        return merged


def build(
    classes: Sequence[CharSet],
    start: _State,
    moves: Callable[[_State], Iterable[tuple[int, _State]]],
    accepts: Callable[[_State], bool],
) -> Dfa:
    """Build the minimal automaton from a start state, each state's moves by class, and a test for accepting."""

    def budgeted_moves(state: _State) -> list[tuple[int, _State]]:
        row = list(moves(state))
        limits.spend(_STATE_STEPS + 2 * len(row))
        return row

    states, rows = explore(start, budgeted_moves, limits.DFA_STATES)
    finals = {number for number, state in enumerate(states) if accepts(state)}
    live = reachable(finals, ((target, source) for source, row in enumerate(rows) for _, target in row))
    if 0 not in live:
        return NO_TEXT
    rows = [[move for move in row if move[1] in live] for row in rows]
    block_of = _equivalence(rows, [finals, live - finals])
    member = {block: state for state, block in block_of.items()}
    blocks, merged = explore(
        block_of[0],
        lambda block: sorted((index, block_of[target]) for index, target in rows[member[block]]),
        limits.DFA_STATES,
    )
    accepting = frozenset(number for number, block in enumerate(blocks) if member[block] in finals)
    return Dfa(tuple(classes), tuple(map(dict, merged)), accepting)


@lru_cache(maxsize=512)
def intersection(left: Dfa, right: Dfa) -> Dfa:
    if ANY_TEXT in (left, right):
        return right if left is ANY_TEXT else left
    return _product(left, right, operator.and_)


@lru_cache(maxsize=512)
def union(left: Dfa, right: Dfa) -> Dfa:
    return _product(left, right, operator.or_)


@lru_cache(maxsize=512)
def difference(left: Dfa, right: Dfa) -> Dfa:
    return _product(left, right, operator.gt)


@lru_cache(maxsize=512)
def one_of(texts: frozenset[str]) -> Dfa:
    """Return the automaton of exactly these texts."""
    letters = {char: index for index, char in enumerate(sorted(set("".join(texts))))}
    onward: dict[str, set[tuple[int, str]]] = defaultdict(set)
    for text in texts:
        limits.DFA_STATES.check(len(text) + len(onward))
        for end, char in enumerate(text):
            onward[text[:end]].add((letters[char], text[: end + 1]))
    return build([charset.of(char) for char in letters], "", lambda text: sorted(onward[text]), texts.__contains__)


@lru_cache(maxsize=512)
def of_length(least: int, most: int | None) -> Dfa:
    """Return the automaton of all texts of `least` to `most` characters. It has a state for each count."""

    def moves(count: int) -> list[tuple[int, int]]:
        return [(0, min(count + 1, least))] if most is None else [(0, count + 1)] * (count < most)

    return build([charset.EVERYTHING], 0, moves, lambda count: count >= least)


def _product(left: Dfa, right: Dfa, keep: Callable[[bool, bool], bool]) -> Dfa:
    """Build the product automaton, which accepts where `keep` says. A side with no move drops out, as state -1."""
    classes = charset.partition(left.classes + right.classes)
    split = len(left.classes)
    pairs = [(min(holders), max(holders) - split) for holders in classes]

    def moves(pair: tuple[int, int]) -> Iterator[tuple[int, tuple[int, int]]]:
        ours, theirs = (dfa.moves[state] if state >= 0 else {} for dfa, state in zip((left, right), pair, strict=True))
        for index, (our_class, their_class) in enumerate(pairs):
            following = ours.get(our_class, -1), theirs.get(their_class, -1)
            if keep(following[0] >= 0, False) or keep(following[0] >= 0, following[1] >= 0):
                yield index, following

    return build(list(classes.values()), (0, 0), moves, lambda at: keep(at[0] in left.finals, at[1] in right.finals))


def shortest_matches(dfa: Dfa) -> Dfa:
    """Keep the matches that do not start with another match. Of `.*END`, that is text up to its first delimiter."""
    return build(
        dfa.classes, 0, lambda state: () if state in dfa.finals else dfa.moves[state].items(), dfa.finals.__contains__
    )


def _equivalence(rows: list[list[tuple[int, int]]], blocks: list[set[int]]) -> dict[int, int]:
    """Map each state to its block, by Hopcroft's refinement. States of one block accept the same texts."""
    arrivals = defaultdict(list)
    for source, row in enumerate(rows):
        for index, target in row:
            arrivals[target].append((index, source))
    blocks = [set(block) for block in blocks]
    block_of = {state: number for number, block in enumerate(blocks) for state in block}
    pending = set(range(len(blocks)))
    while pending:
        sources = defaultdict(list)
        for target in blocks[pending.pop()]:
            for index, source in arrivals[target]:
                sources[index].append(source)
        for states in sources.values():
            touched = defaultdict(set)
            for state in states:
                touched[block_of[state]].add(state)
            for number, part in touched.items():
                if len(part) < len(blocks[number]):
                    blocks[number] -= part
                    block_of.update(dict.fromkeys(part, len(blocks)))
                    pending.add(len(blocks) if number in pending or len(part) < len(blocks[number]) else number)
                    blocks.append(part)
    return block_of


ANY_TEXT = Dfa((charset.EVERYTHING,), ({0: 0},), frozenset({0}))
NO_TEXT = Dfa((), ({},), frozenset())
EMPTY_TEXT = Dfa((), ({},), frozenset({0}))
