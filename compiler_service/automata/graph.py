"""Provides the two graph searches that every construction here is made of."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from compiler_service.limits import Limit

_State = TypeVar("_State", bound=Hashable)
_Label = TypeVar("_Label")


def explore(
    start: _State, moves: Callable[[_State], Iterable[tuple[_Label, _State]]], limit: Limit
) -> tuple[list[_State], list[list[tuple[_Label, int]]]]:
    """Number the states that `start` leads to, breadth first. Return the states, and each one's moves by number."""
    states, numbers, rows = [start], {start: 0}, []
    for state in states:
        row = []
        for label, target in moves(state):
            if target not in numbers:
                numbers[target] = len(states)
                states.append(target)
            row.append((label, numbers[target]))
        rows.append(row)
        limit.check(len(states))
    return states, rows


def reachable(starts: Iterable[int], edges: Iterable[tuple[int, int]]) -> set[int]:
    """Return the nodes that the edges lead to from `starts`, and those themselves."""
    targets = defaultdict(list)
    for source, target in edges:
        targets[source].append(target)
    found = set(starts)
    pending = list(found)
    while pending:
        for target in targets[pending.pop()]:
            if target not in found:
                found.add(target)
                pending.append(target)
    return found
