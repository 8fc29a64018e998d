"""Finds which bytes can come next at each node. Calls are not paired with their returns, so it may name too many."""

from collections import defaultdict

from compiler_service.rules.mutable_rule import START, MutableRule
from guiderail_shared.grammar.rules import Lexeme, RuleCall

Point = tuple[int, int]  # A rule and one of its nodes.

NO_BYTE = 1 << 256  # Among a set of bytes: the end of the text, or a special token.

_END = -1  # A node of its own for the end of a rule.


def next_bytes(rules: list[MutableRule]) -> dict[Point, int]:
    """Return the bytes that can come next at each node of each rule, as the bits of an integer."""
    ahead: dict[Point, int] = defaultdict(int, {(0, _END): NO_BYTE})
    sources: dict[Point, list[Point]] = defaultdict(list)  # The points that reach one without reading.
    for index, rule in enumerate(rules):
        sources[index, _END] += [(index, node) for node in rule.finals]
        for node, edges in enumerate(rule.edges):
            for symbol, target, *_ in edges:
                if symbol is None:
                    sources[index, target].append((index, node))
                elif isinstance(symbol, RuleCall):
                    sources[symbol.rule, START].append((index, node))
                    sources[index, target].append((symbol.rule, _END))
                else:
                    ahead[index, node] |= symbol.automaton.first_bytes if isinstance(symbol, Lexeme) else NO_BYTE
    pending = list(ahead)
    while pending:
        point = pending.pop()
        for source in sources[point]:
            if ahead[point] & ~ahead[source]:
                ahead[source] |= ahead[point]
                pending.append(source)
    return ahead
