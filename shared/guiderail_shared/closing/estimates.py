"""Estimates how many bytes it takes to finish a rule.

The figures only rank the ways on; the parser says which are open.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from math import inf
from weakref import WeakKeyDictionary

from guiderail_shared.grammar.rules import Lexeme, Rule, RuleCall, Symbol
from guiderail_shared.parser.earley import RuleOrigin, RulePosition, Tally
from guiderail_shared.parser.finishing import finish

MOST = 1 << 40  # Stands for any greater cost.
_EXACT_TICKS = 16  # Past these, each tick that is still needed is taken to cost what the last did.
_LENGTHS = WeakKeyDictionary[Lexeme, int]()  # Of each lexeme's shortest text. Many grammars have the same lexemes.


class Estimates:
    """The costs of finishing from the positions of one grammar, computed on demand. `costs` is from `rule_costs`."""

    def __init__(self, rules: Sequence[Rule], costs: Sequence[int]) -> None:
        self._rules = rules
        self._cost = _pricer(costs)
        self._tables: dict[int, _CostTable] = {}
        self._returns: dict[RuleOrigin, dict[int, float]] = {}
        self._to_end: dict[RulePosition, float] = {}

    def to_end(self, position: RulePosition) -> float:
        """Estimate the bytes from a position to the end of the whole text."""
        cost = self._to_end.get(position)
        if cost is None:
            index, node, origin, tally = position
            assert origin is not None
            cost = self._to_end[position] = self._within(index, node, tally) + self._after(origin).get(index, 0)
        return cost

    def _within(self, index: int, node: int, tally: Tally) -> float:
        if index not in self._tables:
            self._tables[index] = _CostTable(self._rules[index], self._cost)
        return self._tables[index].cost(node, tally)

    def _after(self, origin: RuleOrigin) -> dict[int, float]:
        """Estimate, for each rule that began at an origin, the bytes from its end to the end of the text.

        Outer origins are done first.
        """
        pending = [origin]
        while origin not in self._returns:
            origins = (position[2] for positions in pending[-1].callers.values() for position in positions)
            if unknown := [outer for outer in origins if outer and outer not in self._returns]:
                pending += unknown
            elif (known := pending.pop()) not in self._returns:
                self._returns[known] = self._returns_of(known)
        return self._returns[origin]

    def _returns_of(self, origin: RuleOrigin) -> dict[int, float]:
        seeds, arcs = [], defaultdict(list)
        for callee, positions in origin.callers.items():
            for position in positions:
                if position[2] is None:
                    arcs[position[0]].append((self._within(position[0], position[1], position[3]), callee))
                else:
                    seeds.append((self.to_end(position), callee))
        return _dijkstra(seeds, arcs)


def rule_costs(rules: Sequence[Rule]) -> tuple[int, ...]:
    """Estimate the bytes of each whole rule. A rule is priced again whenever one that it calls gets cheaper."""
    callers = defaultdict(set)
    for index, rule in enumerate(rules):
        for callee in [edge.symbol.rule for edges in rule.edges for edge in edges if isinstance(edge.symbol, RuleCall)]:
            callers[callee].add(index)
    costs, pending = [MOST] * len(rules), set(range(len(rules)))
    price = _pricer(costs)
    while pending:
        for index in sorted(pending, reverse=True):  # Callees tend to come after their callers.
            pending.discard(index)
            if (cost := _CostTable(rules[index], price).cost(0, Tally())) < costs[index]:
                costs[index] = int(cost)
                pending |= callers[index]
    return tuple(costs)


def _pricer(costs: Sequence[int]) -> Callable[[Symbol], int]:
    def price(symbol: Symbol) -> int:
        if isinstance(symbol, Lexeme):
            return _LENGTHS.get(symbol) or _LENGTHS.setdefault(symbol, len(finish(symbol)) or MOST)
        return costs[symbol.rule] if isinstance(symbol, RuleCall) else int(symbol is not None)

    return price


class _CostTable:
    """The cost from each node of a rule to its end, for each count of ticks still needed."""

    def __init__(self, rule: Rule, price: Callable[[Symbol], int]) -> None:
        self._least = rule.count.least if rule.count else 0
        edges = [(node, edge, price(edge.symbol)) for node, row in enumerate(rule.edges) for edge in row]
        every, silent = defaultdict(list), defaultdict(list)
        for node, edge, cost in edges:
            every[edge.target].append((cost, node))
            if self._least and not edge.ticks:
                silent[edge.target].append((cost, node))
        self._layers = [_dijkstra([(0, node) for node in rule.finals], every)]
        for _ in range(min(self._least, _EXACT_TICKS)):
            seeds = [(cost + self._layers[-1].get(edge.target, inf), node) for node, edge, cost in edges if edge.ticks]
            self._layers.append(_dijkstra(seeds, silent))
        self._marks = dict.fromkeys(rule.required, inf)
        for _, edge, cost in edges if self._marks else ():
            if edge.mark in self._marks:
                self._marks[edge.mark] = min(self._marks[edge.mark], cost + self._layers[0].get(edge.target, inf))
        self._all_marks = sum(self._marks.values())

    def cost(self, node: int, tally: Tally) -> float:
        need = max(self._least - tally.ticks, 0)
        cost = self._layers[min(need, _EXACT_TICKS)].get(node, MOST)
        if need > _EXACT_TICKS:
            cost += (need - _EXACT_TICKS) * max(cost - self._layers[-2].get(node, 0), 1)
        if self._marks:
            cost += self._all_marks - sum(self._marks.get(mark, 0) for mark in tally.marks)
        return cost


def _dijkstra(seeds: list[tuple[float, int]], arcs: Mapping[int, Sequence[tuple[float, int]]]) -> dict[int, float]:
    """Find the least cost of each node that can be reached. Seeds and arcs are each a cost and where it leads."""
    costs: dict[int, float] = {}
    heapq.heapify(seeds)
    while seeds:
        cost, node = heapq.heappop(seeds)
        if node not in costs:
            costs[node] = cost
            for more, onward in arcs.get(node, ()):
                heapq.heappush(seeds, (cost + more, onward))
    return costs
