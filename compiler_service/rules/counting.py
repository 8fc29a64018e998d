"""Computes the slack table that `Bounds` describes, for a lexeme's automaton or a rule's graph.

`slack[need, state]` is by how much, at the least, a path from `state` to an end overshoots `need` ticks. Row 0 is the
distance to an end, and each row follows from the one before, so the table stops at the first row that repeats. For
`(ab)*`, where each character ticks:

    need    at the start    after `a`
    0       0               1
    1       1               0
    2       0               1          Row 0 again, so the table has two rows, even for a least length of 1,001

At the start, a least length of 3 reads row 1: the shortest such text has 3 + 1 characters. So the lengths 3 to 4 are
admitted, and 3 to 3 is a dead end.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from compiler_service import limits
from guiderail_shared.grammar.automaton import ACCEPTS, TICKS, Automaton
from guiderail_shared.grammar.bounds import NEVER, UNBOUNDED, Bounds
from guiderail_shared.grammar.rules import Rule
from guiderail_shared.jit import Ints, kernel


@lru_cache(maxsize=512)
def length_bounds(automaton: Automaton, least: int, most: int) -> Bounds:
    """Return the bounds that hold a lexeme's length between `least` and `most`."""
    flags, states = automaton.flags, range(len(automaton))
    transitions = {(state, to, bool(flags[to] & TICKS)) for state in states for _, _, to in automaton.arcs(state)}
    return _bounds(len(automaton), transitions, (state for state in states if flags[state] & ACCEPTS), least, most)


def count_bounds(rule: Rule, least: int, most: int) -> Bounds:
    """Return the bounds that hold the count of a rule's ticking edges between `least` and `most`."""
    transitions = [(node, edge.target, edge.ticks) for node, edges in enumerate(rule.edges) for edge in edges]
    return _bounds(len(rule.edges), transitions, rule.finals, least, most)


def _bounds(
    states: int, transitions: Iterable[tuple[int, int, bool]], finals: Iterable[int], least: int, most: int
) -> Bounds:
    limits.LOWER_BOUND.check(least)
    # States are numbered away from the start, so this order carries values back from the ends in few sweeps.
    table = np.array(sorted(transitions, reverse=True), np.int32).reshape(-1, 3)
    ticking, silent = table[table[:, 2] == 1], table[table[:, 2] == 0]
    row = np.full(states, NEVER, np.int32)
    row[list(finals)] = 0
    _relax(row, table)
    rows: dict[bytes, int] = {}
    while row.tobytes() not in rows and len(rows) <= least:
        rows[row.tobytes()] = len(rows)
        limits.SLACK_CELLS.check(len(rows) * states)
        previous, row = row, np.full(states, NEVER, np.int32)
        np.minimum.at(row, ticking[:, 0], previous[ticking[:, 1]])
        _relax(row, silent)
    slack = np.frombuffer(b"".join(rows), np.int32).reshape(-1, states)
    # A table cut short at `least` has no loop, and no use for one: more is never needed.
    return Bounds(least, min(most, UNBOUNDED), slack, rows.get(row.tobytes(), len(rows) - 1))


@kernel()
def _relax(distances: Ints, transitions: Ints) -> None:
    """Lower each state's distance to that of a successor plus the transition's cost, until none falls."""
    changed = True
    while changed:
        changed = False
        for source, target, cost in transitions:
            if distances[target] + cost < distances[source]:
                distances[source] = distances[target] + cost
                changed = True
