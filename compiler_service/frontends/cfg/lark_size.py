"""Measures a Lark grammar before Lark expands it.

Lark writes every reference, option and template out in full, so a few lines can ask for more than any memory.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from lark import Tree
from lark.grammar import Terminal
from lark.load_grammar import REPEAT_BREAK_THRESHOLD, SMALL_FACTOR_THRESHOLD
from lark.utils import small_factors

from compiler_service import limits

_PER_ALTERNATIVE = 8  # Symbols, nodes or characters that cost Lark about as much as one alternative.
_NODES_PER_LEVEL = 3  # Lark's tree has this many for each pair of brackets.


def check_terminals(statements: Tree[Any]) -> None:
    """Limit the expanded size of terminals. It runs before Lark's loader, which already expands their references."""
    bodies = defaultdict(list)
    for term in statements.find_data("term"):
        bodies[str(term.children[0])].append(term.children[-1])
    sizes: dict[str, int] = {}

    def size(node: Any, depth: int) -> int:
        if isinstance(node, Tree):
            limits.GRAMMAR_DEPTH.check(depth // _NODES_PER_LEVEL)
            return 1 + sum(size(child, depth + 1) for child in node.children)
        if not isinstance(node, Terminal):
            return len(str(node)) // _PER_ALTERNATIVE
        if node.name not in sizes:
            sizes[node.name] = 1  # What a recursive terminal finds, which Lark goes on to refuse.
            sizes[node.name] = sum(size(body, depth) for body in bodies.get(node.name, ()))
        return sizes[node.name]

    roots = [*map(Terminal, bodies), *statements.find_data("ignore")]
    limits.EXPANSIONS.check(sum(size(root, 0) for root in roots) // _PER_ALTERNATIVE)


def check_rules(definitions: list[tuple[str, tuple[str, ...], Any, Any]]) -> None:
    """Limit the expanded size of rules, with every instance of a template. It runs before Lark compiles them."""
    _Rules({name: (parameters, tree) for name, parameters, tree, _ in definitions}).check()


class _Size(NamedTuple):
    alternatives: int
    symbols: int  # In all of the alternatives together.

    def times(self, count: int) -> "_Size":
        return _sequence([self] * count)


_SYMBOL, _NOTHING = _Size(1, 1), _Size(1, 0)


class _Rules:
    """Adds up the sizes of the rules that Lark would write."""

    def __init__(self, definitions: Mapping[str, tuple[tuple[str, ...], Any]]) -> None:
        self._definitions = definitions
        self._pending: list[tuple[Any, dict[str, str]]] = [
            (tree, {}) for parameters, tree in definitions.values() if not parameters
        ]
        self._instances: set[str] = set()
        self._total = 0

    def check(self) -> None:
        for tree, arguments in self._pending:
            self._rule(self._size(tree, arguments, 0))

    def _rule(self, size: _Size) -> _Size:
        """Count a rule of this size. Gives the size of a reference to it."""
        self._total += _PER_ALTERNATIVE * size.alternatives + size.symbols
        limits.EXPANSIONS.check(self._total // _PER_ALTERNATIVE)
        return _SYMBOL

    def _size(self, tree: Any, arguments: dict[str, str], depth: int) -> _Size:
        if not isinstance(tree, Tree):
            return _SYMBOL
        limits.GRAMMAR_DEPTH.check(depth // _NODES_PER_LEVEL)
        if tree.data in ("value", "template_usage"):
            self._name(tree, arguments)
            return _SYMBOL
        parts = [self._size(child, arguments, depth + 1) for child in tree.children]
        match tree.data:
            case "expansions":
                return _choice(parts)
            case "maybe":
                return _choice([parts[0], _NOTHING])
            case "expr":
                return self._repetition(parts[0], *map(str, tree.children[1:]))
        return _sequence(parts)

    def _repetition(self, body: _Size, operator: str, *bounds: str) -> _Size:
        if operator != "~":
            once = body if operator == "?" else self._rule(_choice([body, body]))
            return once if operator == "+" else _choice([once, _NOTHING])
        least, most = max(int(bounds[0]), 0), int(bounds[-1])
        if most < REPEAT_BREAK_THRESHOLD:
            return _choice(body.times(count) for count in range(least, most + 1))
        for count in (least, max(most - least + 1, 0)):  # Lark makes a rule for each factor of these two.
            for index, (factor, rest) in enumerate(small_factors(count, SMALL_FACTOR_THRESHOLD)):
                self._rule(body.times(rest if index else factor + rest))
        return _SYMBOL

    def _name(self, node: Any, arguments: dict[str, str]) -> str:
        """Return what Lark calls a symbol. Each new use of a template is a rule, named after all of its arguments."""
        if not isinstance(node, Tree):
            name = getattr(node, "name", str(node))
            return arguments.get(name, name)
        first, *rest = (self._name(child, arguments) for child in node.children)
        name = f"{first}{{{','.join(rest)}}}" if rest else first
        if node.data == "template_usage" and name not in self._instances:
            self._instances.add(name)
            self._rule(_Size(_PER_ALTERNATIVE, len(name)))
            parameters, tree = self._definitions.get(first, ((), None))
            self._pending.append((tree, dict(zip(parameters, rest, strict=False))))
        return name


def _choice(parts: Iterable[_Size]) -> _Size:
    sizes = list(parts)
    return _Size(sum(size.alternatives for size in sizes), sum(size.symbols for size in sizes))


def _sequence(parts: list[_Size]) -> _Size:
    alternatives, symbols = _NOTHING
    for part in parts:
        symbols = symbols * part.alternatives + part.symbols * alternatives
        alternatives *= part.alternatives
        limits.EXPANSIONS.check(alternatives)
    return _Size(alternatives, symbols)
