"""Computes the slack table that `Bounds` describes, for a lexeme's automaton or a rule's graph."""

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
    flags, states = automaton.flags, range(len(automaton))
    links = {(state, to, bool(flags[to] & TICKS)) for state in states for _, _, to in automaton.arcs(state)}
    return _bounds(len(automaton), links, (state for state in states if flags[state] & ACCEPTS), least, most)


def count_bounds(rule: Rule, least: int, most: int) -> Bounds:
    links = [(node, edge.target, edge.ticks) for node, edges in enumerate(rule.edges) for edge in edges]
    return _bounds(len(rule.edges), links, rule.finals, least, most)


def _bounds(
    states: int, links: Iterable[tuple[int, int, bool]], finals: Iterable[int], least: int, most: int
) -> Bounds:
    limits.LOWER_BOUND.check(least)
    # States are numbered away from the start, so this order carries values back from the ends in few sweeps.
    table = np.array(sorted(links, reverse=True), np.int32).reshape(-1, 3)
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
def _relax(distances: Ints, links: Ints) -> None:
    """Lower each state's distance to that of a successor plus the link's cost, until none falls."""
    changed = True
    while changed:
        changed = False
        for source, target, cost in links:
            if distances[target] + cost < distances[source]:
                distances[source] = distances[target] + cost
                changed = True
