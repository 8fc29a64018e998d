"""Lowers GBNF. It has no lexer, so lexemes are made here: each stretch without recursion becomes one, if it fits.

One lexeme for each character would be right too, but would put the parser to work at every byte of every token.
"""

from contextlib import nullcontext
from itertools import groupby

from compiler_service import limits
from compiler_service.automata.spelling import as_utf8
from compiler_service.errors import GrammarError
from compiler_service.frontends.cfg import gbnf_reader
from compiler_service.frontends.cfg.tree import Node, RuleWriter
from compiler_service.frontends.regex.lower import regex_dfa
from compiler_service.rules.builder import Builder
from compiler_service.rules.findings import advise_if_wide
from compiler_service.rules.mutable_rule import MutableRule
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.grammar.rules import Symbol
from guiderail_shared.grammar.snapshot import Snapshot

_LONGEST_REGEX = 20_000
_MOST_REPEATS = 64  # A longer repetition is counted by a rule, where it costs no states.
_DEEPEST_INLINING = 60
_ATTEMPTS = 3  # Stretches that may turn out too large, each at the cost of a failed construction, before none is tried.


def lower_gbnf(builder: Builder, source: str) -> Snapshot:
    return _Lowering(builder, gbnf_reader.read(source)).run("root")


class _Lowering(RuleWriter):
    """A rule writer that makes one lexeme of each stretch that a regex can express."""

    def __init__(self, builder: Builder, definitions: dict[str, Node]) -> None:
        super().__init__(builder, definitions)
        self._regexes: dict[Node, str | None] = {}
        self._attempts = _ATTEMPTS

    def _write(self, node: Node, rule: MutableRule, start: int) -> int:
        if lexeme := self._lexeme([node]):
            return rule.edge(start, lexeme)
        if node.kind != "sequence":
            return super()._write(node, rule, start)
        for is_regular, run in groupby(node.parts, lambda part: self._regex(part) is not None):
            parts = list(run)
            if is_regular and 1 < len(parts) < len(node.parts) and (lexeme := self._lexeme(parts)):
                start = rule.edge(start, lexeme)
            else:
                for part in parts:
                    start = self._write(part, rule, start)
        return start

    def _lexeme(self, nodes: list[Node]) -> Symbol:
        """Return one lexeme for a sequence of nodes, or None if they are not regular or are too large."""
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
        """Write a node as a regex, with the rules that it uses inlined.

        None if it recurses, holds a token, or is too large.
        """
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
