"""Defines the syntax tree of a grammar's rules, and writes such trees as graphs. GBNF and `guidance` share it."""

from collections.abc import Mapping
from dataclasses import dataclass

from compiler_service import limits
from compiler_service.errors import GrammarError, Location, located
from compiler_service.rules.builder import Builder
from compiler_service.rules.mutable_rule import START, MutableRule
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.grammar.rules import RuleCall, Special
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.tokens.token_sets import TokenSet

REPEATS = {"*": (0, UNBOUNDED), "+": (1, UNBOUNDED), "?": (0, 1)}


@dataclass(frozen=True, eq=False)
class Node:
    """A part of a rule: a regex, name or token, with a `text`; or a sequence, choice or repeat, with `parts`."""

    kind: str
    text: str = ""
    parts: tuple["Node", ...] = ()
    times: tuple[int, int] = (1, 1)
    place: Location | None = None
    depth: int = 0


def group(kind: str, parts: tuple[Node, ...], place: Location | None = None) -> Node:
    """Make a node of this kind from its parts, within the limit on nesting. A single part stands for itself."""
    depth = 1 + max((part.depth for part in parts), default=0)
    limits.GRAMMAR_DEPTH.check(depth)
    return parts[0] if len(parts) == 1 else Node(kind, parts=parts, place=place, depth=depth)


def repeat(part: Node, least: int, most: int) -> Node:
    limits.GRAMMAR_DEPTH.check(part.depth)
    return Node("repeat", parts=(part,), times=(least, most), place=part.place, depth=part.depth + 1)


def token_name(text: str) -> str:
    """Check that a text is the name of a token or of a set of tokens, and return it."""
    try:
        TokenSet.parse(text)
    except ValueError as error:
        raise GrammarError(str(error)) from None
    return text


class RuleWriter:
    """Writes a start rule and all the rules that it uses. It knows every kind of node but `regex`."""

    def __init__(self, builder: Builder, definitions: Mapping[str, Node]) -> None:
        self._builder = builder
        self._definitions = definitions
        self._calls: dict[str, RuleCall] = {}
        self._unwritten: list[tuple[str, MutableRule]] = []
        self._empty_rules: set[str] = set()
        self._writing: tuple[Location, str] = (1, 1), ""

    def run(self, first: str) -> Snapshot:
        """Write the grammar that starts at the rule named `first`, and build its snapshot."""
        for definition in self._definitions.values():
            self._check_names(definition)
        self._find_empty_rules()
        self._call(first)
        for name, rule in self._unwritten:
            self._writing = self._definitions[name].place or (1, 1), name
            with located(self._writing[0]):
                rule.finals.add(self._write(self._definitions[name], rule, START))
        with located(self._definitions[first].place):
            return self._builder.build()

    def _check_names(self, node: Node) -> None:
        if node.kind == "name" and node.text not in self._definitions:
            raise GrammarError(f"the rule '{node.text}' is not defined", node.place)
        for part in node.parts:
            self._check_names(part)

    def _call(self, name: str) -> RuleCall:
        if name not in self._calls:
            self._unwritten.append((name, self._builder.rule()))
            self._calls[name] = self._unwritten[-1][1].call
        return self._calls[name]

    def _write(self, node: Node, rule: MutableRule, start: int) -> int:
        """Write a tree into a rule from `start`, and return the rule's node where it ends.

        No edge leads back to `start`.
        """
        match node.kind:
            case "name":
                return rule.edge(start, self._call(node.text))
            case "token":
                return rule.edge(start, Special(node.text))
            case "choice":
                end = rule.node()
                for part in node.parts:
                    rule.edge(self._write(part, rule, start), None, end)
                return end
            case "repeat":
                return rule.edge(start, self._repetition(node))
        for part in node.parts:
            start = self._write(part, rule, start)
        return start

    def _repetition(self, node: Node) -> RuleCall:
        rule = self._builder.rule()
        rule.least, rule.most = node.times
        if self._can_be_empty(node.parts[0]):
            rule.least = 0
            if rule.most < UNBOUNDED:  # The parser follows every count that empty repetitions can reach.
                limits.EMPTY_REPEATS.check(rule.most)
        rule.finals.add(START)
        rule.edge(self._write(node.parts[0], rule, rule.edge(START, None, ticks=True)), None, START)
        return rule.call

    def _can_be_empty(self, node: Node) -> bool:
        limits.spend(1)
        match node.kind:
            case "name":
                return node.text in self._empty_rules
            case "regex" | "token":
                return not node.text
            case "choice":
                return any(map(self._can_be_empty, node.parts))
        return not node.times[0] or all(map(self._can_be_empty, node.parts))

    def _find_empty_rules(self) -> None:
        before = -1
        while len(self._empty_rules) > before:
            before = len(self._empty_rules)
            for name in reversed(list(self._definitions)):  # Rules tend to be defined after their first use.
                if name not in self._empty_rules and self._can_be_empty(self._definitions[name]):
                    self._empty_rules.add(name)
