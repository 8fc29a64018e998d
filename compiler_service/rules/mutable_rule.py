"""Holds a rule while a front end or a pass writes it."""

from dataclasses import dataclass, field
from typing import Self

from guiderail_shared.grammar.automaton import ACCEPTS
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.grammar.rules import Edge, Lexeme, Rule, RuleCall, Symbol

START = 0


@dataclass(eq=False)
class MutableRule:
    """A rule under construction. Its fields are those of `Rule`, with the limits on its ticks as plain numbers."""

    call: RuleCall
    edges: list[list[Edge]] = field(default_factory=lambda: [[]])
    finals: set[int] = field(default_factory=set)
    required: set[int] = field(default_factory=set)
    least: int = 0
    most: int = UNBOUNDED
    is_set: bool = False

    @classmethod
    def of(cls, rule: Rule, call: RuleCall) -> Self:
        """Copy a finished rule, so that it can be changed."""
        least, most = (rule.count.least, rule.count.most) if rule.count else (0, UNBOUNDED)
        return cls(call, list(map(list, rule.edges)), set(rule.finals), set(rule.required), least, most, rule.is_set)

    def node(self, *, final: bool = False) -> int:
        """Add a node, and return its number."""
        if final:
            self.finals.add(len(self.edges))
        self.edges.append([])
        return len(self.edges) - 1

    def edge(
        self,
        source: int,
        symbol: Symbol,
        target: int | None = None,
        *,
        ticks: bool = False,
        mark: int = 0,
        closes: bool = False,
    ) -> int:
        """Add an edge, to a new node unless a target is given, and return where it leads."""
        target = self.node() if target is None else target
        edge = Edge(symbol, target, ticks, mark, closes)
        self.edges[source].append(edge)
        if isinstance(symbol, Lexeme) and matches_empty_text(symbol):
            # The matcher ends a lexeme only after a byte, so the empty match needs an edge of its own.
            self.edges[source].append(edge._replace(symbol=None))
        return target

    def path(self, source: int, *symbols: Symbol, to: int | None = None, closes: bool = False) -> int:
        """Add edges that read the symbols in turn, and return where they lead. `closes` is for the first."""
        for symbol in symbols[:-1]:
            source, closes = self.edge(source, symbol, closes=closes), False
        return self.edge(source, symbols[-1] if symbols else None, to, closes=closes)


def matches_empty_text(lexeme: Lexeme) -> bool:
    return bool(lexeme.automaton.flags[0] & ACCEPTS) and not (lexeme.length and lexeme.length.least)
