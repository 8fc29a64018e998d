"""Tells apart the contexts of a use by the terminal before it, where they differ in its rivals.

A rival that a use meets in only some of its contexts is *occasional*. Each use is followed by a known set of occasional
rivals, and the rules are split by that set. A name that is also a keyword starts a second parse, which brings rivals of
its own, so the texts on which a terminal ties with another are set apart from the rest.
"""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

from compiler_service.frontends.guidance.contexts import Context, Use
from compiler_service.frontends.guidance.rivals import Uses
from compiler_service.frontends.guidance.terminals import Terminals, TextTerminal
from compiler_service.rules.mutable_rule import MutableRule
from compiler_service.rules.splitting import split
from compiler_service.rules.trim import trim
from guiderail_shared.grammar.rules import Lexeme, Rule, RuleCall, Special, Symbol

TerminalSet = frozenset[int]  # By their numbers.

_NONE: TerminalSet = frozenset()


class Ties(NamedTuple):
    """The texts of a terminal that match one of its `partners` as well or, unless they `hold`, those that do not."""

    partners: TerminalSet = _NONE
    hold: bool = False


class Variant(NamedTuple):
    """One copy of a use: the rivals that it gives way to, and the part of its texts that it reads."""

    use: Use
    rivals: TerminalSet
    ties: Ties


class _Transition(NamedTuple):
    before: Context
    read: TerminalSet
    after: Context


class Variants:
    """The rules, split by occasional rivals. In `rules`, the name of each special token is an index into `all`."""

    def __init__(self, rules: tuple[Rule, ...], contexts: list[Context], uses: Uses, terminals: Terminals) -> None:
        self.all: list[Variant] = []
        self._uses, self._terminals = uses, terminals
        self._occasional = cache(self._find_occasional)
        self._all_occasional = _NONE.union(*(summary.occasional for summary in uses.texts.values()))
        self._transitions: dict[Use, list[_Transition]] = defaultdict(list)
        for context in contexts if self._all_occasional else ():
            for read, after in context.transitions.items():
                for use in (use for number in read for use in context.uses(number)):
                    self._transitions[use].append(_Transition(context, read, after))
        # Contexts, each with the rivals that are assumed there.
        self._arrivals = {(contexts[0], self._occasional(contexts[0])): None}
        copies = [_named_by_use(index, rule) for index, rule in enumerate(rules)]
        self.rules = trim(split(copies, self._occasional(contexts[0]), self._parts))

    def narrowed(self) -> list[int]:
        """Return the terminals that still give way to a rival in some context that lacks it."""
        found = {
            use[0]: None
            for context, occasional in self._arrivals
            for use, met in self._met(context)
            if self._uses.texts[use].occasional & occasional - met
        }
        return list(found)

    def _parts(self, symbol: Lexeme | Special, occasional: TerminalSet) -> dict[TerminalSet, Symbol]:
        """Make the variants of a use among these occasional rivals, by the rivals that each leaves behind."""
        assert isinstance(symbol, Special)
        number, rule, node = map(int, symbol.name.split())
        use, parts = (number, rule, node), dict[TerminalSet, Symbol]()
        summary = self._uses.texts.get(use)
        rivals = summary.rivals - (summary.occasional - occasional) if summary else _NONE
        transitions = [one for one in self._transitions.get(use, ()) if self._occasional(one.before) <= occasional]
        for after, ties in self._leaving(number, transitions).items():
            self._arrivals |= {(one.after, after): None for one in transitions if _may_take(one, ties)}
            parts[after] = Special(str(len(self.all)))
            self.all.append(Variant(use, rivals, ties))
        return parts

    def _leaving(self, number: int, transitions: list[_Transition]) -> dict[TerminalSet, Ties]:
        """Return the sets of occasional rivals that a use may leave behind, each with the texts after which it does."""
        terminal = self._terminals.all[number]
        if not transitions:
            return {self._all_occasional: Ties()}
        tied = _NONE.union(*(self._occasional(transition.after) for transition in transitions))
        lone = [self._occasional(transition.after) for transition in transitions if len(transition.read) == 1]
        if not lone or not isinstance(terminal, TextTerminal) or terminal.nodes is not None:
            return {tied: Ties()}
        untied = _NONE.union(*lone)
        partners = _NONE.union(*(one.read for one in transitions if self._occasional(one.after) - untied)) - {number}
        return {untied: Ties(partners), tied: Ties(partners, hold=True)} if partners else {tied: Ties()}

    def _find_occasional(self, context: Context) -> TerminalSet:
        return _NONE.union(*(met for _, met in self._met(context)))

    def _met(self, context: Context) -> list[tuple[Use, TerminalSet]]:
        """Return the uses in a context that have occasional rivals, each with those that it meets there."""
        uses = ((use, lexer) for number, lexer in context.lexers.items() for use in context.uses(number))
        summaries = ((use, self._uses.texts.get(use), lexer) for use, lexer in uses)
        return [(use, one.occasional & one.rivals_in(lexer)) for use, one, lexer in summaries if one and one.occasional]


def _named_by_use(index: int, rule: Rule) -> MutableRule:
    """Copy a rule, with each terminal renamed after its use: its number, the rule's, and the node that it leads to."""
    copy = MutableRule.of(rule, RuleCall(index))
    for edges in copy.edges:
        for at, edge in enumerate(edges):
            if isinstance(edge.symbol, Special):
                edges[at] = edge._replace(symbol=Special(f"{edge.symbol.name} {index} {edge.target}"))
    return copy


def _may_take(transition: _Transition, ties: Ties) -> bool:
    """Tell whether a transition's texts can be among these. A partner that its context lacks may match them unseen."""
    if ties.hold:
        return bool(ties.partners & transition.read or ties.partners - transition.before.lexers.keys())
    return not ties.partners & transition.read
