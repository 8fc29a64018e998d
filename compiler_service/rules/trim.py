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


def trim(mutable_rules: list[MutableRule]) -> tuple[Rule, ...]:
    """Finish the rules, without their dead ends and unused parts. Raises `EmptyGrammarError` if no text matches."""
    rules = _productive(mutable_rules)
    for index in sorted(rules, reverse=True):  # Inner sets tend to be written after outer ones.
        mutable = mutable_rules[index]
        if mutable.is_set and mutable.least > 1 and index in rules and not _can_be_filled(rules, index):
            mutable_rules = [*mutable_rules[:index], MutableRule(RuleCall(index)), *mutable_rules[index + 1 :]]
            rules = _productive(mutable_rules)
    if 0 not in rules:
        error = EmptyGrammarError("no text matches the grammar")
        error.productive = frozenset(rules)
        raise error
    return _grammar(rules, 0)


def _grammar(rules: dict[int, Rule], start: int) -> tuple[Rule, ...]:
    """Return one rule and those that it needs, numbered from 0."""
    used = reachable([start], ((index, callee) for index, rule in rules.items() for callee in _callees(rule)))
    order = [start, *sorted(used - {start})]
    if order == list(range(len(order))):
        return tuple(rules[index] for index in order)
    calls: dict[Symbol, RuleCall] = {RuleCall(index): RuleCall(number) for number, index in enumerate(order)}
    return tuple(_renumbered(rules[index], calls) for index in order)


def _can_be_filled(rules: dict[int, Rule], index: int) -> bool:
    """Tell whether a set has as many different items as it needs.

    Only writing them out shows that, as a value has many texts.
    """
    return has_text(Snapshot(_grammar(rules, index)))


def _productive(mutable_rules: list[MutableRule]) -> dict[int, Rule]:
    """Return the rules that match some text, trimmed. Each is tried again when one that it calls turns out to."""
    callers = defaultdict(set)
    for index, mutable in enumerate(mutable_rules):
        for callee in _callees(mutable):
            callers[callee].add(index)
    rules: dict[int, Rule] = {}
    pending = set(range(len(mutable_rules)))
    while pending:
        for index in sorted(pending, reverse=True):  # Callees tend to be written after their callers.
            pending.discard(index)
            if rule := _trimmed(mutable_rules[index], rules):
                if index not in rules:
                    pending |= callers[index]
                rules[index] = rule
    return rules


def _trimmed(mutable: MutableRule, productive: dict[int, Rule]) -> Rule | None:
    """Keep the part of a rule that lies on a path from its start to an end. Return None if it matches no text."""
    passable = [
        (node, edge) for node, edges in enumerate(mutable.edges) for edge in edges if _passable(edge, productive)
    ]
    kept = reachable([START], [(node, edge.target) for node, edge in passable])
    kept &= reachable(mutable.finals, [(edge.target, node) for node, edge in passable])
    if START not in kept:
        return None
    number = {node: index for index, node in enumerate(sorted(kept))}
    edges: list[list[Edge]] = [[] for _ in number]
    for node, edge in passable:
        if node in kept and (target := number.get(edge.target)) is not None:
            edges[number[node]].append(edge if target == edge.target else Edge(edge.symbol, target, *edge[2:]))
    if mutable.required and not mutable.required <= {edge.mark for row in edges for edge in row}:
        return None
    finals = frozenset(number[node] for node in mutable.finals & kept)
    rule = Rule(tuple(map(tuple, edges)), finals, None, frozenset(mutable.required), mutable.is_set)
    if not mutable.least and mutable.most >= UNBOUNDED:
        return rule
    count = count_bounds(rule, mutable.least, mutable.most)
    return replace(rule, count=count) if count.admits(0, START) and _can_tick(rule, mutable.least) else None


def _can_tick(rule: Rule, times: int) -> bool:
    """Tell whether a rule has enough edges to tick so many times.

    The slack table takes every edge to be repeatable, but marks and distinct texts run out.
    """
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
    """Tell whether an edge's symbol matches some text, given the rules that are known to."""
    symbol = edge.symbol
    if isinstance(symbol, Lexeme):
        can_read = bool(symbol.automaton.first_bytes) and (symbol.length is None or symbol.length.admits(0, 0))
        return can_read and (not symbol.taken or symbol.is_endless or has_texts((symbol,), 1))
    return not isinstance(symbol, RuleCall) or symbol.rule in productive


def _callees(rule: Rule | MutableRule) -> set[int]:
    return {edge.symbol.rule for edges in rule.edges for edge in edges if isinstance(edge.symbol, RuleCall)}


def _renumbered(rule: Rule, calls: dict[Symbol, RuleCall]) -> Rule:
    edges = tuple(tuple(Edge(calls.get(edge.symbol, edge.symbol), *edge[1:]) for edge in row) for row in rule.edges)
    return Rule(edges, rule.finals, rule.count, rule.required, rule.is_set)
