"""Compiles away limits on what may follow a lexeme.

A real lexer does not end a name where another letter follows. Such a limit is an automaton that must accept all of the
text after the lexeme, and it watches that text until it is certain to. This pass splits every rule and lexeme by the
watchers pending before and after it. The result is an ordinary grammar, so trimming finds the dead ends that limits
cause, and the matcher needs nothing.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from compiler_service import limits
from compiler_service.automata.graph import explore, reachable
from compiler_service.rules.counting import length_bounds
from compiler_service.rules.draft import START, Draft
from compiler_service.rules.neighbours import next_bytes
from shared.automaton import ACCEPTS, DEAD, Automaton
from shared.grammar import Call, Edge, Lexeme, Special, Symbol


class Watcher(NamedTuple):
    automaton: Automaton
    certain: int | None  # The state in which it has seen enough.
    state: int = 0


Watchers = frozenset[Watcher]
Entry = tuple[int, Watchers]  # A rule, and the watchers pending where it begins.

_NONE: Watchers = frozenset()


def enforce_follow_limits(drafts: list[Draft], follow_limits: Mapping[Lexeme, Watcher]) -> list[Draft]:
    """Each limit multiplies the rules, so those that nothing in the grammar could break are dropped first."""
    following = next_bytes(drafts)
    needed = {lexeme: one for lexeme, one in follow_limits.items() if _may_object(one, following.get(lexeme, 0))}
    return _Splitter(drafts, needed).run() if needed else drafts


class _Splitter:
    def __init__(self, drafts: list[Draft], follow_limits: Mapping[Lexeme, Watcher]) -> None:
        self._drafts = drafts
        self._follow_limits = follow_limits
        self._lexemes: dict[tuple[Lexeme, Watchers], dict[Watchers, Lexeme]] = {}
        self._exits: dict[Entry, dict[Watchers, Call]] = {}
        self._callers: dict[Entry, dict[Entry, None]] = defaultdict(dict)
        self._pending: dict[Entry, None] = {}
        self._work = 0
        self._split = [Draft(Call(0))]

    def run(self) -> list[Draft]:
        top = self._enter((0, _NONE))
        while self._pending:
            self._split_rule(self._pending.popitem()[0])
        end = self._split[0].node(final=True)
        for after, call in top.items():
            if _may_end(after):
                self._split[0].edge(START, call, end)
        return self._split

    def _enter(self, entry: Entry) -> dict[Watchers, Call]:
        """The parts of a rule found so far, by the watchers that they leave pending."""
        if entry not in self._exits:
            self._exits[entry] = {}
            self._pending[entry] = None
        return self._exits[entry]

    def _split_rule(self, entry: Entry) -> None:
        draft, exits = self._drafts[entry[0]], self._exits[entry]

        def moves(point: tuple[int, Watchers]) -> Iterator[tuple[Edge, tuple[int, Watchers]]]:
            for edge in draft.edges[point[0]]:
                for after, symbol in self._parts(edge.symbol, point[1], entry).items():
                    yield edge._replace(symbol=symbol), (edge.target, after)

        points, rows = explore((START, entry[1]), moves, limits.EDGES)
        self._work += sum(map(len, rows))
        limits.EDGES.check(self._work)
        edges = [[edge._replace(target=target) for edge, target in row] for row in rows]
        finals = defaultdict(set)
        for number, (node, after) in enumerate(points):
            if node in draft.finals:
                finals[after].add(number)
        for after, nodes in finals.items():
            if after not in exits:
                limits.RULES.check(len(self._split))
                exits[after] = Call(len(self._split))
                self._split.append(draft)
                self._pending |= self._callers[entry]
            self._split[exits[after].rule] = replace(draft, call=exits[after], edges=edges, finals=nodes)

    def _parts(self, symbol: Symbol, before: Watchers, caller: Entry) -> Mapping[Watchers, Symbol]:
        match symbol:
            case Call(rule):
                self._callers[rule, before][caller] = None
                return self._enter((rule, before))
            case Lexeme():
                if (symbol, before) not in self._lexemes:
                    self._lexemes[symbol, before] = self._split_lexeme(symbol, before)
                return self._lexemes[symbol, before]
            case Special():
                return {_NONE: symbol} if _may_end(before) else {}
        return {before: None}

    def _split_lexeme(self, lexeme: Lexeme, before: Watchers) -> dict[Watchers, Lexeme]:
        automaton = lexeme.automaton
        own = frozenset({self._follow_limits[lexeme]}) if lexeme in self._follow_limits else _NONE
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
    """The watchers still pending after a byte, or None if one objects."""
    moved = [watcher._replace(state=watcher.automaton.step(watcher.state, byte)) for watcher in watchers]
    if any(watcher.state == DEAD for watcher in moved):
        return None
    return frozenset(watcher for watcher in moved if watcher.state != watcher.certain)


def _may_object(watcher: Watcher, following: int) -> bool:
    watchers, possible = frozenset({watcher}), (byte for byte in range(256) if following >> byte & 1)
    return not _may_end(watchers) or any(_watch(watchers, byte) != _NONE for byte in possible)


def _may_end(watchers: Watchers) -> bool:
    return all(watcher.automaton.flags[watcher.state] & ACCEPTS for watcher in watchers)


def _ending_at(finals: set[int], rows: list[list[tuple[tuple[int, int], int]]], flags: list[int]) -> Automaton:
    live = sorted(reachable(finals, ((target, state) for state, row in enumerate(rows) for _, target in row)))
    number = {state: index for index, state in enumerate(live)}
    arcs = [[(*span, number[target]) for span, target in rows[state] if target in number] for state in live]
    return Automaton.from_arcs(arcs, [flags[state] | ACCEPTS * (state in finals) for state in live])
