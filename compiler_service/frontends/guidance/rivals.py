"""Sums up, for each use of a terminal in the rules, the contexts in which it is read."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import or_

from compiler_service.errors import GrammarError
from compiler_service.frontends.guidance.contexts import Context, Use
from compiler_service.frontends.guidance.lexer import ALWAYS, Lexer
from compiler_service.frontends.guidance.terminals import Terminals, TextTerminal

BEGINNING: Use = -1, 0, 0  # What ignored text follows at the start.


@dataclass
class UseSummary:
    """What all the contexts of one use of a terminal add up to: their lexers, and what may follow it."""

    terminal: int
    lexers: dict[Lexer, None] = field(default_factory=dict)
    following: int = ALWAYS  # The bytes that may come after it.
    banned: int = 0  # For ignored text: those that come next in the contexts that have none.

    @cached_property
    def rivals(self) -> frozenset[int]:
        """The terminals that, in some context, keep it from ending where the rules would let it."""
        return frozenset[int]().union(*map(self.rivals_in, self.lexers))

    @cached_property
    def occasional(self) -> frozenset[int]:
        """Those of its rivals that some of its contexts lack."""
        return self.rivals - self.rivals.intersection(*map(self.rivals_in, self.lexers))

    @property
    def is_uniform(self) -> bool:
        """Whether one set of rivals is right for all of its contexts."""
        return not self.occasional and not self.banned & self.following & ~ALWAYS

    @property
    def can_end(self) -> bool:
        """Whether, in some context, the lexer ends it before something that may follow it."""
        endings = (ending for lexer in self.lexers for ending in lexer.endings[self.terminal].values())
        return any(self.following & ~(ALWAYS | ending.banned()) for ending in endings)

    def rivals_in(self, lexer: Lexer) -> frozenset[int]:
        return frozenset(rival for rival, taken in lexer.rivals[self.terminal].items() if taken & self.following)


class Uses:
    """The summaries of all uses.

    `texts` has those of the terminals, and `gaps` those of the ignored text after each.
    """

    def __init__(self, contexts: list[Context], terminals: Terminals) -> None:
        self.texts: dict[Use, UseSummary] = {}
        self.gaps: dict[Use, UseSummary] = {}
        self._terminals = terminals
        self._note_gap(BEGINNING, contexts[0])
        for context in contexts:
            onward = defaultdict(list)
            for read, after in context.transitions.items():
                for number in read:
                    onward[number].append(after)
            for number in context.positions:
                self._note(context, number, onward[number])

    @property
    def is_uniform(self) -> bool:
        return all(one.is_uniform for one in (*self.texts.values(), *self.gaps.values()))

    @property
    def endless(self) -> list[TextTerminal]:
        """The terminals that end at none of their uses. One that is counted ends at its bound, whatever follows."""
        ended = {one.terminal for one in self.texts.values() if one.can_end}
        texts = (self._terminals.text(one.terminal) for one in self.texts.values() if one.terminal not in ended)
        return [text for text in dict.fromkeys(texts) if not text.is_counted]

    def _note(self, context: Context, number: int, onward: list[Context]) -> None:
        for use in context.uses(number):
            if number in context.lexers:
                summary = self.texts.setdefault(use, UseSummary(number))
                summary.lexers[context.lexers[number]] = None
                summary.following = reduce(or_, (after.following for after in onward), summary.following)
            for after in onward:
                self._note_gap(use, after)
        if isinstance(text := self._terminals.all[number], TextTerminal) and text.stop:
            self._check_stop(text, onward)

    def _note_gap(self, use: Use, context: Context) -> None:
        if (ignored := self._terminals.ignored) is not None:
            summary = self.gaps.setdefault(use, UseSummary(ignored))
            if ignored in context.lexers:
                summary.lexers[context.lexers[ignored]] = None
                summary.following |= context.following
            else:
                summary.banned |= context.following & ~ALWAYS

    def _check_stop(self, text: TextTerminal, onward: list[Context]) -> None:
        for other in (self._terminals.all[number] for after in onward for number in after.lexers):
            if isinstance(other, TextTerminal) and other.literal.startswith(text.stop):
                reason = f"{other.name} may read the stop of '{text.name}' again, but does not always follow it"
                raise GrammarError(
                    f"{reason}; write suffix= in place of stop=, and leave the stop out of {other.name}", text.place
                )
