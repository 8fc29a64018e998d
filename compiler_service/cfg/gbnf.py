"""Lowers GBNF. It has no lexer, so lexemes are made here: each stretch without recursion becomes one, if it fits.

One lexeme for each character would be right too, but would put the parser to work at every byte of every token.
"""

from contextlib import nullcontext
from itertools import groupby

from compiler_service import limits
from compiler_service.automata.spelling import as_utf8
from compiler_service.cfg import gbnf_reader
from compiler_service.cfg.gbnf_reader import Node
from compiler_service.errors import GrammarError, Place, located
from compiler_service.regex.lower import regex_dfa
from compiler_service.report import advise_if_wide
from compiler_service.rules.builder import Builder
from compiler_service.rules.draft import START, Draft
from shared.bounds import UNBOUNDED
from shared.grammar import Call, Special, Symbol
from shared.snapshot import Snapshot

_LONGEST_REGEX = 20_000
_MOST_REPEATS = 64  # A longer repetition is counted by a rule, where it costs no states.
_DEEPEST_INLINING = 60
_ATTEMPTS = 3  # Stretches that may turn out too large, each at the cost of a failed construction, before none is tried.


def lower_gbnf(builder: Builder, source: str) -> Snapshot:
    return _Lowering(builder, gbnf_reader.read(source)).run()


class _Lowering:
    def __init__(self, builder: Builder, definitions: dict[str, Node]) -> None:
        self._builder = builder
        self._definitions = definitions
        self._regexes: dict[Node, str | None] = {}
        self._calls: dict[str, Call] = {}
        self._unwritten: list[tuple[str, Draft]] = []
        self._empty_rules: set[str] = set()
        self._attempts = _ATTEMPTS
        self._writing: tuple[Place, str] = (1, 1), "root"

    def run(self) -> Snapshot:
        for definition in self._definitions.values():
            self._check_names(definition)
        self._find_empty_rules()
        self._call("root")
        for name, rule in self._unwritten:
            self._writing = self._definitions[name].place or (1, 1), name
            with located(self._writing[0]):
                rule.finals.add(self._write(self._definitions[name], rule, START))
        with located(self._definitions["root"].place):
            return self._builder.build()

    def _check_names(self, node: Node) -> None:
        if node.kind == "name" and node.text not in self._definitions:
            raise GrammarError(f"the rule '{node.text}' is not defined", node.place)
        for part in node.parts:
            self._check_names(part)

    def _call(self, name: str) -> Call:
        if name not in self._calls:
            self._unwritten.append((name, self._builder.rule()))
            self._calls[name] = self._unwritten[-1][1].call
        return self._calls[name]

    def _write(self, node: Node, rule: Draft, start: int) -> int:
        """Returns the node where it ends. No edge leads back to `start`."""
        if lexeme := self._lexeme([node]):
            return rule.edge(start, lexeme)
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
        for is_regular, run in groupby(node.parts, lambda part: self._regex(part) is not None):
            parts = list(run)
            if is_regular and 1 < len(parts) < len(node.parts) and (lexeme := self._lexeme(parts)):
                start = rule.edge(start, lexeme)
            else:
                for part in parts:
                    start = self._write(part, rule, start)
        return start

    def _repetition(self, node: Node) -> Call:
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
            for name in reversed(self._definitions):  # Rules tend to be defined after their first use.
                if name not in self._empty_rules and self._can_be_empty(self._definitions[name]):
                    self._empty_rules.add(name)

    def _lexeme(self, nodes: list[Node]) -> Symbol:
        regexes = [self._regex(node) for node in nodes]
        is_atom = len(nodes) == 1 and nodes[0].kind == "regex"
        if None in regexes or not (self._attempts or is_atom):
            return None
        try:
            with nullcontext() if is_atom else limits.budget(limits.INLINING_WORK):
                lexeme = self._builder.lexeme(as_utf8(regex_dfa("".join(map(str, regexes)))))
        except GrammarError:
            if is_atom:
                raise
            self._attempts -= 1
            return None
        advise_if_wide(self._builder.findings, *self._writing, lexeme)
        return lexeme

    def _regex(self, node: Node, depth: int = 0) -> str | None:
        """None if the node recurses, holds a token, or is too large."""
        if node.kind == "regex":
            return node.text
        if node not in self._regexes:
            self._regexes[node] = None  # What a recursive use will find.
            least, most = node.times
            if node.kind != "token" and depth < _DEEPEST_INLINING and max(least, most % UNBOUNDED) <= _MOST_REPEATS:
                parts = [self._regex(part, depth + 1) for part in node.parts or self._target(node)]
                times = f"{{{least},{most if most < UNBOUNDED else ''}}}" if node.kind == "repeat" else ""
                regex = f"(?:{('|' if node.kind == 'choice' else '').join(map(str, parts))}){times}"
                self._regexes[node] = None if None in parts or len(regex) > _LONGEST_REGEX else regex
        return self._regexes[node]

    def _target(self, node: Node) -> tuple[Node, ...]:
        return (self._definitions[node.text],) if node.kind == "name" else ()
