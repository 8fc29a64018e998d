"""Compiles away limits on what may follow a lexeme.

A real lexer does not end a name where another letter follows. Such a limit is an automaton that must accept all of the
text after the lexeme, and it watches that text until it is certain to. This pass splits every rule and lexeme by the
watchers pending before and after it. The result is an ordinary grammar, so trimming finds the dead ends that limits
cause, and the matcher needs nothing.

Take `NAME " "? VALUE`, where NAME is `[a-z]+` and may not be followed by a letter, and VALUE is `[a-z0-9]+`:

    path             the watcher of NAME          VALUE becomes
    NAME " " VALUE   is satisfied by the space    [a-z0-9]+
    NAME VALUE       is pending as VALUE starts   [0-9][a-z0-9]*

So `a b` and `a1` match, and `ab` does not.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import groupby
from typing import NamedTuple

from compiler_service import limits
from compiler_service.automata.graph import explore, reachable
from compiler_service.rules.counting import length_bounds
from compiler_service.rules.mutable_rule import MutableRule
from compiler_service.rules.neighbours import NO_BYTE, next_bytes
from compiler_service.rules.splitting import split
from guiderail_shared.grammar.automaton import ACCEPTS, DEAD, Automaton
from guiderail_shared.grammar.rules import Lexeme, Special, Symbol


class FollowWatcher(NamedTuple):
    """The automaton of a follow limit, and its state in the text after the lexeme."""

    automaton: Automaton
    certain: int | None  # The state in which it has seen enough.
    state: int = 0


Watchers = frozenset[FollowWatcher]

_NONE: Watchers = frozenset()


def enforce_follow_limits(rules: list[MutableRule], follow_limits: Mapping[Lexeme, FollowWatcher]) -> list[MutableRule]:
    """Rewrite the rules so that every text of theirs keeps the follow limits.

    Each watcher multiplies the rules, so it is dropped wherever nothing that can come next could break its limit.
    """
    ahead, may_object = next_bytes(rules), cache(_may_object)
    needed = {
        symbol: follow_limits[symbol]
        for index, rule in enumerate(rules)
        for edges in rule.edges
        for symbol, target, *_ in edges
        if isinstance(symbol, Lexeme) and symbol in follow_limits
        if may_object(follow_limits[symbol], ahead[index, target])
    }

    def pending(watchers: Watchers, rule: int, node: int) -> Watchers:
        return watchers and frozenset(one for one in watchers if may_object(one, ahead[rule, node]))

    def parts(symbol: Lexeme | Special, before: Watchers) -> Mapping[Watchers, Symbol]:
        if isinstance(symbol, Special):
            return {_NONE: symbol} if _may_end(before) else {}
        return _split_lexeme(symbol, before, frozenset({needed[symbol]}) if symbol in needed else _NONE)

    return split(rules, _NONE, parts, _may_end, pending) if needed else rules


def _split_lexeme(lexeme: Lexeme, before: Watchers, own: Watchers) -> dict[Watchers, Lexeme]:
    """Split a lexeme that starts under the watchers `before`, by those pending after it, which include its `own`."""
    automaton = lexeme.automaton
    if not before:
        return {own: lexeme}

    def moves(point: tuple[int, Watchers]) -> Iterator[tuple[tuple[int, int], tuple[int, Watchers]]]:
        for low, high, target in automaton.arcs(point[0]):
            limits.spend((high - low + 1) * len(point[1]))
            for after, run in groupby(range(low, high + 1), lambda byte: _watch(point[1], byte)):
                if after is not None:
                    run_bytes = list(run)
                    yield (run_bytes[0], run_bytes[-1]), (target, after)

    points, rows = explore((0, before), moves, limits.DFA_STATES)
    finals = defaultdict(set)
    for number, (state, after) in enumerate(points):
        if automaton.flags[state] & ACCEPTS:
            finals[after | own].add(number)
    flags = [automaton.flags[state] & ~ACCEPTS for state, _ in points]
    parts = {after: _ending_at(nodes, rows, flags) for after, nodes in finals.items()}
    length = lexeme.length
    return {
        after: replace(lexeme, automaton=part, length=length and length_bounds(part, length.least, length.most))
        for after, part in parts.items()
    }


def _watch(watchers: Watchers, byte: int) -> Watchers | None:
    """Return the watchers still pending after a byte, or None if one objects."""
    moved = [watcher._replace(state=watcher.automaton.step(watcher.state, byte)) for watcher in watchers]
    if any(watcher.state == DEAD for watcher in moved):
        return None
    return frozenset(watcher for watcher in moved if watcher.state != watcher.certain)


def _may_object(watcher: FollowWatcher, following: int) -> bool:
    """Tell whether any of the `following` bytes, a bit set, could break a watcher's limit or leave it pending."""
    watchers, possible = frozenset({watcher}), (byte for byte in range(256) if following >> byte & 1)
    cannot_end = following & NO_BYTE and not _may_end(watchers)
    return bool(cannot_end) or any(_watch(watchers, byte) != _NONE for byte in possible)


def _may_end(watchers: Watchers) -> bool:
    return all(watcher.automaton.flags[watcher.state] & ACCEPTS for watcher in watchers)


def _ending_at(finals: set[int], rows: list[list[tuple[tuple[int, int], int]]], flags: list[int]) -> Automaton:
    live = sorted(reachable(finals, ((target, state) for state, row in enumerate(rows) for _, target in row)))
    number = {state: index for index, state in enumerate(live)}
    arcs = [[(*span, number[target]) for span, target in rows[state] if target in number] for state in live]
    return Automaton.from_arcs(arcs, [flags[state] | ACCEPTS * (state in finals) for state in live])
