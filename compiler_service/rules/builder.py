"""What front ends write rules with. They may leave dead ends and empty rules behind: `build` removes them."""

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


class Builder:
    """The first rule made is the grammar's."""

    def __init__(self) -> None:
        self.findings = Findings()
        self._edges = 0
        self._drafts: list[MutableRule] = []
        self._lexemes: dict[object, Lexeme] = {}
        self._literals: dict[frozenset[bytes], Lexeme] = {}
        self._follow_limits: dict[Lexeme, FollowWatcher] = {}

    def rule(self) -> MutableRule:
        limits.RULES.check(len(self._drafts))
        self._drafts.append(MutableRule(RuleCall(len(self._drafts))))
        return self._drafts[-1]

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
        """With `followed_by`, that automaton must accept all of the text after a non-empty match."""
        key = automaton, least, most, taken, multiples, followed_by
        if key not in self._lexemes:
            length = length_bounds(automaton, least, most) if least or most < UNBOUNDED else None
            self._lexemes[key] = Lexeme(automaton, length, taken, multiples)
            if followed_by is not None and followed_by.certain != 0:
                self._follow_limits[self._lexemes[key]] = FollowWatcher(
                    spelling.as_utf8(followed_by), followed_by.certain
                )
        return self._lexemes[key]

    def literal(self, *texts: bytes) -> Lexeme:
        """Any one of these texts."""
        key = frozenset(texts)
        if key not in self._literals:
            self._literals[key] = self.lexeme(spelling.literals(key))
        return self._literals[key]

    def include(self, snapshot: Snapshot) -> RuleCall:
        """A call into a grammar that was compiled apart. Its automata, and so its cached masks, are reused."""
        offset = len(self._drafts)
        for rule in snapshot.rules:
            draft = self.rule()
            draft.finals, draft.required, draft.is_set = set(rule.finals), set(rule.required), rule.is_set
            if rule.count:
                draft.least, draft.most = rule.count.least, rule.count.most
            draft.edges = [
                [edge._replace(symbol=_shifted(edge.symbol, offset)) for edge in edges] for edges in rule.edges
            ]
        return RuleCall(offset)

    def count_edges(self, rule: MutableRule) -> None:
        """For a front end whose rules can be far larger than its source, to be stopped early."""
        self._edges += sum(map(len, rule.edges))
        limits.EDGES.check(self._edges)

    def build(self) -> Snapshot:
        """Raises `EmptyGrammarError` if no text matches."""
        drafts = enforce_follow_limits(self._drafts, self._follow_limits) if self._follow_limits else self._drafts
        return Snapshot(trim(drafts), tuple(map(str, self.findings.warnings)))


def _shifted(symbol: Symbol, offset: int) -> Symbol:
    return RuleCall(symbol.rule + offset) if isinstance(symbol, RuleCall) else symbol
