"""Runs a finite machine alongside a grammar, by splitting each rule by the machine's states before and after it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Generic, TypeVar

from compiler_service import limits
from compiler_service.automata.graph import explore
from compiler_service.rules.mutable_rule import START, MutableRule
from guiderail_shared.grammar.rules import Edge, Lexeme, RuleCall, Special, Symbol

_State = TypeVar("_State", bound=Hashable)


def split(
    rules: list[MutableRule],
    start: _State,
    parts: Callable[[Lexeme | Special, _State], Mapping[_State, Symbol]],
    may_end: Callable[[_State], bool] = lambda _: True,
    simplified: Callable[[_State, int, int], _State] = lambda state, *_: state,
) -> list[MutableRule]:
    """Build the product of a grammar and a finite machine that begins in `start`, and must end where `may_end` says.

    `parts` gives what is read in place of a symbol in some state, by the state that it leads to. `simplified` gives a
    state without what cannot matter from some rule's node on, so that fewer are told apart.
    """
    return _Splitter(rules, parts, simplified).run(start, may_end)


class _Splitter(Generic[_State]):
    """Splits rules until no new part turns up. An *entry* is a rule and the state in which it begins."""

    def __init__(
        self,
        rules: list[MutableRule],
        parts: Callable[[Lexeme | Special, _State], Mapping[_State, Symbol]],
        simplified: Callable[[_State, int, int], _State],
    ) -> None:
        self._rules, self._simplified = rules, simplified
        self._read = cache(parts)
        self._exits: dict[tuple[int, _State], dict[_State, RuleCall]] = {}
        self._callers: dict[tuple[int, _State], dict[tuple[int, _State], None]] = defaultdict(dict)
        self._pending: dict[tuple[int, _State], None] = {}
        self._work = 0
        self._split = [MutableRule(RuleCall(0))]

    def run(self, start: _State, may_end: Callable[[_State], bool]) -> list[MutableRule]:
        top = self._enter((0, start))
        while self._pending:
            self._split_rule(self._pending.popitem()[0])
        end = self._split[0].node(final=True)
        for after, call in top.items():
            if may_end(after):
                self._split[0].edge(START, call, end)
        return self._split

    def _enter(self, entry: tuple[int, _State]) -> dict[_State, RuleCall]:
        """Return the parts of a rule found so far, by the state in which they end. A new entry is queued."""
        if entry not in self._exits:
            self._exits[entry] = {}
            self._pending[entry] = None
        return self._exits[entry]

    def _split_rule(self, entry: tuple[int, _State]) -> None:
        """Write an entry's part for each state in which it can end. A new part queues the entry's callers again."""
        rule, exits = self._rules[entry[0]], self._exits[entry]

        def moves(point: tuple[int, _State]) -> Iterator[tuple[Edge, tuple[int, _State]]]:
            for edge in rule.edges[point[0]]:
                for after, symbol in self._parts(edge.symbol, point[1], entry).items():
                    yield edge._replace(symbol=symbol), (edge.target, self._simplified(after, entry[0], edge.target))

        points, rows = explore((START, entry[1]), moves, limits.EDGES)
        self._work += sum(map(len, rows))
        limits.EDGES.check(self._work)
        edges = [[edge._replace(target=target) for edge, target in row] for row in rows]
        finals = defaultdict(set)
        for number, (node, after) in enumerate(points):
            if node in rule.finals:
                finals[after].add(number)
        for after, nodes in finals.items():
            if after not in exits:
                limits.RULES.check(len(self._split))
                exits[after] = RuleCall(len(self._split))
                self._split.append(rule)
                self._pending |= self._callers[entry]
            self._split[exits[after].rule] = replace(rule, call=exits[after], edges=edges, finals=nodes)

    def _parts(self, symbol: Symbol, before: _State, caller: tuple[int, _State]) -> Mapping[_State, Symbol]:
        if isinstance(symbol, RuleCall):
            entry = symbol.rule, self._simplified(before, symbol.rule, START)
            self._callers[entry][caller] = None
            return self._enter(entry)
        return {before: None} if symbol is None else self._read(symbol, before)
