"""Keeps a closing tag out of a custom tool's input, where a model writes that input with no escapes.

Each lexeme loses its texts that hold the tag. A grammar whose lexemes might spell it between them is refused.
*Progress* is how many bytes of the tag a text ends with. The tag's first byte occurs only once in it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from compiler_service.rules.counting import length_bounds
from guiderail_shared.grammar.automaton import ACCEPTS, Arc, Automaton
from guiderail_shared.grammar.rules import Lexeme, RuleCall
from guiderail_shared.grammar.snapshot import Snapshot

_Pair = tuple[int, int]  # A state of an automaton, and the progress there.


def without_closer(snapshot: Snapshot, closer: bytes) -> Snapshot | None:
    """Narrow a grammar to the texts that do not hold `closer`. Return None where that cannot be done."""
    new = {one: _narrowed(one, closer) for one in snapshot.symbols if isinstance(one, Lexeme)}
    narrowed = with_lexemes(snapshot, new)
    return None if _may_spell(narrowed, closer) else narrowed


def with_lexemes(snapshot: Snapshot, new: Mapping[Any, Lexeme]) -> Snapshot:
    """Return a grammar's rules with some of their lexemes replaced."""
    rules = []
    for rule in snapshot.rules:
        rows = (tuple(edge._replace(symbol=new.get(edge.symbol, edge.symbol)) for edge in row) for row in rule.edges)
        rules.append(replace(rule, edges=tuple(rows)))
    return Snapshot(tuple(rules))


def _narrowed(lexeme: Lexeme, closer: bytes) -> Lexeme:
    """Return a lexeme without its texts that hold the tag. One that has no others stays as it is."""
    graph = _product(lexeme.automaton, closer, 0)
    if all(progress < len(closer) for _, progress in graph):
        return lexeme
    flags, sources = lexeme.automaton.flags, defaultdict(list)
    for pair, arcs in graph.items():
        for _, _, target in arcs:
            sources[target].append(pair)
    pending = [pair for pair in graph if flags[pair[0]] & ACCEPTS and pair[1] < len(closer)]
    live = set(pending)
    while pending:
        pending += (found := set(sources[pending.pop()]) - live)
        live |= found
    if (0, 0) not in live:
        return lexeme
    numbers = {pair: number for number, pair in enumerate(pair for pair in graph if pair in live)}
    rows: list[list[Arc]] = [[(*arc[:2], numbers[arc[2]]) for arc in graph[pair] if arc[2] in live] for pair in numbers]
    automaton, length = Automaton.from_arcs(rows, [flags[state] for state, _ in numbers]), lexeme.length
    return replace(lexeme, automaton=automaton, length=length and length_bounds(automaton, length.least, length.most))


def _product(automaton: Automaton, closer: bytes, progress: int) -> dict[_Pair, list[tuple[int, int, _Pair]]]:
    """Return the arcs of each pair that can be reached from the start. One that has the whole tag has none."""
    graph: dict[_Pair, list[tuple[int, int, _Pair]]] = {(0, progress): []}
    for pair in (pending := [(0, progress)]):
        state, count = pair
        for low, high, target in automaton.arcs(state) if count < len(closer) else ():
            for first, last, after in _split(low, high, {closer[0]: 1, closer[count]: count + 1}):
                graph[pair].append((first, last, (target, after)))
                if (target, after) not in graph:
                    graph[target, after] = []
                    pending.append((target, after))
    return graph


def _split(low: int, high: int, progress: dict[int, int]) -> Iterator[Arc]:
    """Split a range of bytes by the progress after each, which is 0 for those that are not listed."""
    for byte in sorted(byte for byte in progress if low <= byte <= high):
        if low < byte:
            yield low, byte - 1, 0
        yield byte, byte, progress[byte]
        low = byte + 1
    if low <= high:
        yield low, high, 0


def _may_spell(snapshot: Snapshot, closer: bytes) -> bool:
    """Tell whether a run of lexemes might hold the tag. A rule is taken to return to any of its callers."""

    @cache
    def endings(automaton: Automaton, progress: int) -> set[int]:
        pairs = _product(automaton, closer, progress)
        return {after for state, after in pairs if after == len(closer) or automaton.flags[state] & ACCEPTS}

    returns = defaultdict(list)
    for number, rule in enumerate(snapshot.rules):
        for edge in (edge for row in rule.edges for edge in row):
            if isinstance(edge.symbol, RuleCall):
                returns[edge.symbol.rule].append((number, edge.target))
    seen, pending = {(0, 0, 0)}, [(0, 0, 0)]
    while pending:
        number, node, progress = pending.pop()
        if progress == len(closer):
            return True
        rule = snapshot.rules[number]
        found = {(*place, progress) for place in returns[number]} if node in rule.finals else set()
        for symbol, target, *_ in rule.edges[node]:
            if isinstance(symbol, Lexeme):
                found |= {(number, target, after) for after in endings(symbol.automaton, progress)}
            else:
                found.add((symbol.rule, 0, progress) if isinstance(symbol, RuleCall) else (number, target, progress))
        pending += found - seen
        seen |= found
    return False
