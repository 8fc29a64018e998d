"""Finds which terminals the parser expects together, by following it over terminals in place of text.

A grammar that does not nest has finitely many contexts, and all are found. In any other, the search takes the new kinds
of context first, and stops at a limit. Whatever it finds can really occur.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from compiler_service import limits
from compiler_service.frontends.guidance.lexer import ALWAYS, Lexer
from compiler_service.frontends.guidance.terminals import Terminals, TextTerminal
from compiler_service.rules.neighbours import NO_BYTE
from guiderail_shared.grammar.rules import Rule
from guiderail_shared.parser.earley import EarleyRow, Parser, RulePosition

Use = tuple[int, int, int]  # A terminal, with the rule and the node to which reading it leads.


@dataclass(eq=False)
class Context:
    """The parser's state between two terminals, with the lexers for those that it expects."""

    positions: dict[int, list[RulePosition]]  # To which each terminal that is expected leads.
    is_complete: bool
    lexers: dict[int, Lexer]  # For each terminal that is text, ignored text among them where that may come.
    following: int  # The bytes that may come next.
    transitions: dict[frozenset[int], "Context"] = field(default_factory=dict)  # By the terminals read together.

    def uses(self, terminal: int) -> list[Use]:
        return [(terminal, rule, node) for rule, node, *_ in self.positions.get(terminal, ())]


class Contexts:
    """The search for a grammar's contexts.

    `found` are those whose transitions are known, from the first on. If it `is_exhaustive`, there are no others.
    """

    def __init__(
        self, rules: tuple[Rule, ...], terminals: Terminals, first_bytes: Sequence[int], flags: set[str]
    ) -> None:
        self.found: list[Context] = []
        self.is_exhaustive = True
        self._parser = Parser(rules)
        self._terminals, self._first_bytes = terminals, first_bytes
        self._ignores_again = "ignore_once" not in flags
        self._lexers: dict[frozenset[int], Lexer] = {}
        self._lexers_by_expected: dict[frozenset[int], dict[int, Lexer]] = {}
        self._rows: dict[tuple[RulePosition, ...], EarleyRow] = {}
        self._contexts: dict[object, Context] = {}
        self._kinds: Counter[object] = Counter()
        self._pending: list[tuple[int, int, Context, EarleyRow]] = []
        self._work = 0
        self._context(self._parser.start(), may_ignore="allow_initial_skip" in flags)
        self._search()

    def lexer(self, numbers: frozenset[int]) -> Lexer:
        """Return the lexer that runs these terminals side by side."""
        if numbers not in self._lexers:
            self._lexers[numbers] = Lexer(self._texts(numbers))
        return self._lexers[numbers]

    def _search(self) -> None:
        revisiting = 0
        while self._pending:
            visits, _, context, row = heapq.heappop(self._pending)
            if (
                self._work > limits.CONTEXT_STEPS
                or visits > limits.REVISITS
                or (visits and revisiting > limits.REVISIT_STEPS)
            ):
                self.is_exhaustive = False
                return
            before = self._work
            self._follow(context, row)
            self.found.append(context)
            revisiting += self._work - before if visits else 0

    def _follow(self, context: Context, row: EarleyRow) -> None:
        outcomes = [read for lexer in dict.fromkeys(context.lexers.values()) for read in lexer.outcomes]
        for read in outcomes + [frozenset({number}) for number in context.positions if number not in context.lexers]:
            if self._terminals.ignored in read:
                context.transitions[read] = self._context(row, may_ignore=self._ignores_again)
                continue
            positions = tuple(position for number in sorted(read) for position in context.positions[number])
            if positions not in self._rows:
                self._rows[positions] = self._parser.row(list(positions))
            context.transitions[read] = self._context(self._rows[positions], may_ignore=True)

    def _context(self, row: EarleyRow, *, may_ignore: bool) -> Context:
        self._work += 1 + len(row.specials)
        key = frozenset(row.specials), row.complete, may_ignore
        if key not in self._contexts:
            positions = defaultdict(list)
            for name, position in row.specials:
                positions[int(name)].append(position)
            expected, ignored = set(positions), self._terminals.ignored
            if may_ignore and ignored is not None and not all(map(self._is_json, expected)):
                expected.add(ignored)
            following = reduce(or_, (self._first_bytes[number] for number in expected), ALWAYS | NO_BYTE * row.complete)
            context = Context(dict(positions), row.complete, self._lexers_for(frozenset(expected)), following)
            kind = frozenset((name, *position[:2]) for name, position in row.specials), row.complete
            heapq.heappush(self._pending, (self._kinds[kind], len(self._contexts), context, row))
            self._kinds[kind] += 1
            self._contexts[key] = context
        return self._contexts[key]

    def _lexers_for(self, expected: frozenset[int]) -> dict[int, Lexer]:
        """Give each expected terminal its lexer.

        Terminals that share no first byte never meet, so they get separate, small lexers, which come again in other
        contexts.
        """
        if expected not in self._lexers_by_expected:
            groups: dict[int, list[int]] = {}
            for number in self._texts(expected):
                met = [firsts for firsts in groups if firsts & self._first_bytes[number]]
                members = [other for firsts in met for other in groups.pop(firsts)]
                groups[reduce(or_, met, self._first_bytes[number])] = [*members, number]
            lexers = ((members, self.lexer(frozenset(members))) for members in groups.values())
            self._lexers_by_expected[expected] = {number: lexer for members, lexer in lexers for number in members}
        return self._lexers_by_expected[expected]

    def _texts(self, numbers: frozenset[int]) -> Mapping[int, TextTerminal]:
        return {
            number: text for number in sorted(numbers) if isinstance(text := self._terminals.all[number], TextTerminal)
        }

    def _is_json(self, number: int) -> bool:
        terminal = self._terminals.all[number]
        return not isinstance(terminal, TextTerminal) and terminal.kind == "json"
