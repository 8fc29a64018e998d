"""Removes all that cannot be part of a finished text, so that no allowed prefix is a dead end."""

from collections import defaultdict
from dataclasses import replace

from compiler_service.automata.graph import reachable
from compiler_service.errors import GrammarError
from compiler_service.rules.counting import count_bounds
from compiler_service.rules.mutable_rule import START, MutableRule
from compiler_service.rules.speller import has_text
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.grammar.rules import Edge, Lexeme, Rule, RuleCall, Symbol
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.parser.distinct import has_texts


class EmptyGrammarError(GrammarError):
    """No text matches. `productive` holds the rules that do match some, from which a front end can find the cause."""

    productive: frozenset[int] = frozenset()


def trim(drafts: list[MutableRule]) -> tuple[Rule, ...]:
    rules = _productive(drafts)
    for index in sorted(rules, reverse=True):  # Inner sets tend to be written after outer ones.
        if drafts[index].is_set and drafts[index].least > 1 and index in rules and not _can_be_filled(rules, index):
            drafts = [*drafts[:index], MutableRule(RuleCall(index)), *drafts[index + 1 :]]
            rules = _productive(drafts)
    if 0 not in rules:
        error = EmptyGrammarError("no text matches the grammar")
        error.productive = frozenset(rules)
        raise error
    return _grammar(rules, 0)


def _grammar(rules: dict[int, Rule], start: int) -> tuple[Rule, ...]:
    """One rule and those that it needs, numbered from 0."""
    used = reachable([start], ((index, callee) for index, rule in rules.items() for callee in _callees(rule)))
    order = [start, *sorted(used - {start})]
    calls: dict[Symbol, RuleCall] = {RuleCall(index): RuleCall(number) for number, index in enumerate(order)}
    return tuple(_renumbered(rules[index], calls) for index in order)


def _can_be_filled(rules: dict[int, Rule], index: int) -> bool:
    """Whether a set has as many different items as it needs. Only writing them out tells, as a value has many texts."""
    return has_text(Snapshot(_grammar(rules, index)))


def _productive(drafts: list[MutableRule]) -> dict[int, Rule]:
    """The rules that match some text, trimmed. A rule is looked at again whenever one that it calls turns out to."""
    callers = defaultdict(set)
    for index, draft in enumerate(drafts):
        for callee in _callees(draft):
            callers[callee].add(index)
    rules: dict[int, Rule] = {}
    pending = set(range(len(drafts)))
    while pending:
        for index in sorted(pending, reverse=True):  # Callees tend to be written after their callers.
            pending.discard(index)
            if rule := _trimmed(drafts[index], rules):
                if index not in rules:
                    pending |= callers[index]
                rules[index] = rule
    return rules


def _trimmed(draft: MutableRule, productive: dict[int, Rule]) -> Rule | None:
    links = [(node, edge) for node, edges in enumerate(draft.edges) for edge in edges if _passable(edge, productive)]
    kept = reachable([START], ((node, edge.target) for node, edge in links))
    kept &= reachable(draft.finals, ((edge.target, node) for node, edge in links))
    if START not in kept:
        return None
    number = {node: index for index, node in enumerate(sorted(kept))}
    edges: list[list[Edge]] = [[] for _ in number]
    for node, edge in links:
        if node in kept and edge.target in kept:
            edges[number[node]].append(Edge(edge.symbol, number[edge.target], *edge[2:]))
    if not draft.required <= {edge.mark for row in edges for edge in row}:
        return None
    finals = frozenset(number[node] for node in draft.finals & kept)
    rule = Rule(tuple(map(tuple, edges)), finals, None, frozenset(draft.required), draft.is_set)
    if not draft.least and draft.most >= UNBOUNDED:
        return rule
    count = count_bounds(rule, draft.least, draft.most)
    return replace(rule, count=count) if count.admits(0, START) and _can_tick(rule, draft.least) else None


def _can_tick(rule: Rule, times: int) -> bool:
    """The slack table takes every edge to be repeatable, but marks and distinct texts run out."""
    marks, lexemes = set(), []
    for edge in (edge for edges in rule.edges for edge in edges if edge.ticks):
        if edge.mark:
            marks.add(edge.mark)
        elif isinstance(edge.symbol, Lexeme) and edge.symbol.taken is not None:
            lexemes.append(edge.symbol)
        else:
            return True
    return has_texts(tuple(lexemes), times - len(marks))


def _passable(edge: Edge, productive: dict[int, Rule]) -> bool:
    match edge.symbol:
        case RuleCall(rule):
            return rule in productive
        case Lexeme(automaton, length, taken):
            can_read = automaton.continues(0) and (length is None or length.admits(0, 0))
            return can_read and (not taken or edge.symbol.is_endless or has_texts((edge.symbol,), 1))
    return True


def _callees(rule: Rule | MutableRule) -> set[int]:
    return {edge.symbol.rule for edges in rule.edges for edge in edges if isinstance(edge.symbol, RuleCall)}


def _renumbered(rule: Rule, calls: dict[Symbol, RuleCall]) -> Rule:
    edges = tuple(tuple(Edge(calls.get(edge.symbol, edge.symbol), *edge[1:]) for edge in row) for row in rule.edges)
    return Rule(edges, rule.finals, rule.count, rule.required, rule.is_set)
