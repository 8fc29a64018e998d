"""Tells apart the contexts of a use by the terminal before it, where they differ in its rivals.

A rival that a use meets in only some of its contexts is *passing*. Each use is followed by a known set of passing
rivals, and the rules are split by that set. A name that is also a keyword starts a second parse, which brings rivals
of its own, so the texts on which a terminal ties with another are set apart from the rest.
"""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

from compiler_service.frontends.guidance.contexts import Context, Use
from compiler_service.frontends.guidance.rivals import Uses
from compiler_service.frontends.guidance.terminals import Terminals, Text
from compiler_service.rules.mutable_rule import MutableRule
from compiler_service.rules.splitting import split
from compiler_service.rules.trim import trim
from guiderail_shared.grammar.rules import Lexeme, Rule, RuleCall, Special, Symbol

Numbers = frozenset[int]  # Of terminals.

_NONE: Numbers = frozenset()


class Ties(NamedTuple):
    """The texts of a terminal that match one of its `partners` as well or, unless they `hold`, those that do not."""

    partners: Numbers = _NONE
    hold: bool = False


class Variant(NamedTuple):
    use: Use
    rivals: Numbers
    ties: Ties


class _Step(NamedTuple):
    before: Context
    read: Numbers
    after: Context


class Variants:
    """In `rules`, the name of each special token is an index into `all`."""

    def __init__(self, rules: tuple[Rule, ...], contexts: list[Context], uses: Uses, terminals: Terminals) -> None:
        self.all: list[Variant] = []
        self._uses, self._terminals = uses, terminals
        self._passing = cache(self._find_passing)
        self._every = _NONE.union(*(readings.passing for readings in uses.texts.values()))
        self._steps: dict[Use, list[_Step]] = defaultdict(list)
        for context in contexts if self._every else ():
            for read, after in context.steps.items():
                for use in (use for number in read for use in context.uses(number)):
                    self._steps[use].append(_Step(context, read, after))
        self._arrivals = {(contexts[0], self._passing(contexts[0])): None}  # Contexts, with the rivals assumed there.
        drafts = [_named_by_use(index, rule) for index, rule in enumerate(rules)]
        self.rules = trim(split(drafts, self._passing(contexts[0]), self._parts))

    def narrowed(self) -> list[int]:
        """The terminals that still give way to a rival in some context that lacks it."""
        found = {
            use[0]: None
            for context, passing in self._arrivals
            for use, met in self._met(context)
            if self._uses.texts[use].passing & passing - met
        }
        return list(found)

    def _parts(self, symbol: Lexeme | Special, passing: Numbers) -> dict[Numbers, Symbol]:
        assert isinstance(symbol, Special)
        number, rule, node = map(int, symbol.name.split())
        use, parts = (number, rule, node), dict[Numbers, Symbol]()
        readings = self._uses.texts.get(use)
        rivals = readings.rivals - (readings.passing - passing) if readings else _NONE
        steps = [step for step in self._steps.get(use, ()) if self._passing(step.before) <= passing]
        for after, ties in self._leaving(number, steps).items():
            self._arrivals |= {(step.after, after): None for step in steps if _may_take(step, ties)}
            parts[after] = Special(str(len(self.all)))
            self.all.append(Variant(use, rivals, ties))
        return parts

    def _leaving(self, number: int, steps: list[_Step]) -> dict[Numbers, Ties]:
        """The passing rivals that a use may leave behind, each set with the texts after which it does."""
        terminal = self._terminals.all[number]
        if not steps:
            return {self._every: Ties()}
        tied = _NONE.union(*(self._passing(step.after) for step in steps))
        lone = [self._passing(step.after) for step in steps if len(step.read) == 1]
        if not lone or not isinstance(terminal, Text) or terminal.nodes is not None:
            return {tied: Ties()}
        untied = _NONE.union(*lone)
        partners = _NONE.union(*(step.read for step in steps if self._passing(step.after) - untied)) - {number}
        return {untied: Ties(partners), tied: Ties(partners, hold=True)} if partners else {tied: Ties()}

    def _find_passing(self, context: Context) -> Numbers:
        return _NONE.union(*(met for _, met in self._met(context)))

    def _met(self, context: Context) -> list[tuple[Use, Numbers]]:
        """The uses in a context that have passing rivals, each with those that it meets there."""
        uses = ((use, lexer) for number, lexer in context.lexers.items() for use in context.uses(number))
        readings = ((use, self._uses.texts.get(use), lexer) for use, lexer in uses)
        return [(use, one.passing & one.rivals_in(lexer)) for use, one, lexer in readings if one and one.passing]


def _named_by_use(index: int, rule: Rule) -> MutableRule:
    draft = MutableRule.of(rule, RuleCall(index))
    for edges in draft.edges:
        for at, edge in enumerate(edges):
            if isinstance(edge.symbol, Special):
                edges[at] = edge._replace(symbol=Special(f"{edge.symbol.name} {index} {edge.target}"))
    return draft


def _may_take(step: _Step, ties: Ties) -> bool:
    """Whether a step's texts can be among these. A partner that its context lacks may match them unseen."""
    if ties.hold:
        return bool(ties.partners & step.read or ties.partners - step.before.lexers.keys())
    return not ties.partners & step.read
