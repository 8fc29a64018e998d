"""Collects the rules that a front end writes. They may have dead ends and empty rules: `build` removes those."""

from functools import lru_cache

from compiler_service import limits
from compiler_service.automata import spelling
from compiler_service.automata.dfa import Dfa
from compiler_service.rules.counting import length_bounds
from compiler_service.rules.findings import Findings
from compiler_service.rules.follow import FollowWatcher, enforce_follow_limits
from compiler_service.rules.mutable_rule import MutableRule
from compiler_service.rules.trim import trim
from guiderail_shared.grammar.automaton import Automaton
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.grammar.multiples import Multiples
from guiderail_shared.grammar.rules import Lexeme, RuleCall, Symbol
from guiderail_shared.grammar.snapshot import Snapshot

_SHARED_BYTES = 64 << 10  # A lexeme with a larger automaton is not kept for later grammars.


class Builder:
    """Makes the rules and lexemes of one grammar. The first rule made is the start rule."""

    def __init__(self) -> None:
        self.findings = Findings()
        self._edges = 0
        self._rules: list[MutableRule] = []
        self._lexemes: dict[object, Lexeme] = {}
        self._literals: dict[frozenset[bytes], Lexeme] = {}
        self._follow_limits: dict[Lexeme, FollowWatcher] = {}

    def rule(self) -> MutableRule:
        """Add an empty rule. An edge calls it by its `call`."""
        limits.RULES.check(len(self._rules))
        self._rules.append(MutableRule(RuleCall(len(self._rules))))
        return self._rules[-1]

    def lexeme(
        self,
        automaton: Automaton,
        *,
        least: int = 0,
        most: int = UNBOUNDED,
        taken: frozenset[bytes] | None = None,
        multiples: Multiples | None = None,
        followed_by: Dfa | None = None,
    ) -> Lexeme:
        """Return the lexeme of an automaton, with `least` to `most` ticks. Equal arguments give the same lexeme.

        With `followed_by`, that automaton must accept all of the text after a non-empty match.
        """
        key = automaton, least, most, taken, multiples, followed_by
        if key not in self._lexemes:
            # A follow limit is kept by its lexeme's identity, so that lexeme is shared with no other.
            is_shared = followed_by is None and not taken and len(automaton.data) <= _SHARED_BYTES
            make = _shared_lexeme if is_shared else _lexeme
            self._lexemes[key] = make(automaton, least, most, taken, multiples)
            if followed_by is not None and followed_by.certain != 0:
                self._follow_limits[self._lexemes[key]] = FollowWatcher(
                    spelling.as_utf8(followed_by), followed_by.certain
                )
        return self._lexemes[key]

    def literal(self, *texts: bytes) -> Lexeme:
        """Return the lexeme that reads any one of these texts."""
        key = frozenset(texts)
        if key not in self._literals:
            self._literals[key] = self.lexeme(spelling.literals(key))
        return self._literals[key]

    def include(self, snapshot: Snapshot) -> RuleCall:
        """Copy in a grammar that was compiled apart, and return a call to it. Its cached masks are reused."""
        offset = len(self._rules)
        for rule in snapshot.rules:
            copy = self.rule()
            copy.finals, copy.required, copy.is_set = set(rule.finals), set(rule.required), rule.is_set
            if rule.count:
                copy.least, copy.most = rule.count.least, rule.count.most
            copy.edges = [
                [edge._replace(symbol=_shifted(edge.symbol, offset)) for edge in edges] for edges in rule.edges
            ]
        return RuleCall(offset)

    def count_edges(self, rule: MutableRule) -> None:
        """Count a rule's edges against the limit, to stop a front end whose rules far outgrow its source."""
        self._edges += sum(map(len, rule.edges))
        limits.EDGES.check(self._edges)

    def build(self) -> Snapshot:
        """Enforce the follow limits, trim, and return the snapshot. Raises `EmptyGrammarError` if no text matches."""
        rules = enforce_follow_limits(self._rules, self._follow_limits) if self._follow_limits else self._rules
        return Snapshot(trim(rules), tuple(map(str, self.findings.warnings)))


def _lexeme(
    automaton: Automaton, least: int, most: int, taken: frozenset[bytes] | None, multiples: Multiples | None
) -> Lexeme:
    length = length_bounds(automaton, least, most) if least or most < UNBOUNDED else None
    return Lexeme(automaton, length, taken, multiples)


_shared_lexeme = lru_cache(maxsize=512)(_lexeme)


def _shifted(symbol: Symbol, offset: int) -> Symbol:
    return RuleCall(symbol.rule + offset) if isinstance(symbol, RuleCall) else symbol
