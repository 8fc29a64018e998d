"""Decides a reply's tokens: those that are sampled, those that its grammar forces, and those that close it in time.

Unless it may be cut, a constrained reply always holds a *closing*: tokens that complete its text within its budget. A
sample is taken only if a closing is known from there too. If not, the one in hand ends the reply. With a token for each
character, and a budget of 6, an array of strings goes:

    text    room   closing   sample
    ["      4      "]        a        taken, since "] then fits in the 3 that are left
    ["a     3      "]        b        taken
    ["ab    2      "]        c        refused, since "] would not fit in 1. The reply is ["ab"]

Most samples are *routine*: they are taken as they are, and at most complete the text. A kernel takes those, and the
reply hears of them only when there is something to decide.
"""

from collections import deque
from collections.abc import Callable, Sequence

from decode_service.engine.messages import EngineRequest, FinishReason, OutputToken, ReplyPart, TokenOrigin
from decode_service.engine.structured.grammar import EngineGrammar
from decode_service.engine.structured.reasoning import ReasoningState
from guiderail_shared.closing.closer import PostponedError
from guiderail_shared.matcher.states import GrammarState
from guiderail_shared.parser.earley import AmbiguityError

MOST_POSTPONEMENTS = 1_000  # Of the search for a closing. Past this much work, the one in hand ends the reply.


class ReplyState:
    """Follows one reply through its thoughts, its grammar and any prose after that.

    A method that raises `PostponedError` has decided nothing.
    """

    def __init__(self, request: EngineRequest, grammar: EngineGrammar | None = None) -> None:
        self.due: deque[OutputToken] = deque()  # Decided, and not yet taken by the sequence.
        self.room = request.sampling.max_tokens
        self.finish: FinishReason | None = None
        self.is_closed = False
        self.grammar = grammar
        self.state = grammar.start() if grammar else None  # None in plain text.
        self._stop_tokens = request.sampling.stop_tokens
        self._has_prose = request.has_prose
        self._reasoning, self._reports_wishes = request.reasoning, request.reports_wishes
        self._reasoning_state: ReasoningState | None = None
        self._answer: tuple[list[OutputToken], GrammarState | None, FinishReason | None] = (
            [],
            None,
            None,
        )  # As far as it was forced.
        self._postponements = 0
        self._closing: Sequence[int] | None = None
        if grammar and request.closes:
            self._closing = grammar.snapshot.shortest
            assert self._closing is not None and len(self._closing) <= self.room

    @property
    def closes(self) -> bool:
        """Whether it holds a closing."""
        return self._closing is not None

    @property
    def routine(self) -> tuple[int, ReplyPart]:
        """After how many more tokens there is something to decide at the latest, and the part of plain ones."""
        if self._reasoning_state:
            return min(self._reasoning_state.routine_room, self.room), ReplyPart.REASONING
        return self.room, ReplyPart.PROSE

    def skip(self, count: int, state: GrammarState | None, closing: Sequence[int] | None) -> None:
        """Catch up with routine tokens, which have led to this state and its closing."""
        self.room -= count
        self.state = state
        if self._reasoning_state:
            self._reasoning_state.skip(count)
        elif state and state.is_finished:
            self.finish = FinishReason.STOP
        elif state and self.closes:
            self._closing = closing

    def is_masked(self, state: GrammarState | None) -> bool:
        """Tell whether a sample in this state needs a mask.

        Where prose may begin, any token may come, and the first that the grammar cannot read is prose.
        """
        return state is not None and not (self._has_prose and state.row.complete)

    def open(self) -> None:
        """Take what the grammar forces before the model has chosen anything. If it may think first, that waits."""
        reasoning = self._reasoning
        reserved = len(reasoning.ending) if reasoning and reasoning.start is None else 0
        self.room -= reserved
        if self.state is not None:
            self._steer(lambda: self._follow([]))
        self.room += reserved
        if reasoning:
            self._reasoning_state = ReasoningState(reasoning, self.room - len(self._closing or ()), self._stop_tokens)
            self._answer = [*self.due], self.state, self.finish
            self.due, self.state, self.finish = deque(), None, None
            self._think(self._reasoning_state.open())

    def extend(self, choose: Callable[[GrammarState | None], OutputToken]) -> None:
        """Add the next sample, and whatever it forces.

        `choose` gives the sample under a state's mask, or under none. If it raises, nothing is decided.
        """
        if self._reasoning_state:
            self._think(tokens := self._reasoning_state.take(choose(None)))
            if tokens or self.grammar:  # A sample that was taken under no mask cannot start a structure.
                return
        self._steer(lambda: self._take(choose))

    def _think(self, tokens: list[OutputToken]) -> None:
        """Add tokens of a thought, and begin the answer if they end it."""
        self._add(tokens)
        if self._reasoning_state and self._reasoning_state.is_over:
            opening, self.state, finish = self._answer
            self.due += opening
            self._reasoning_state, self.finish = None, finish
            if not finish:
                self._steer(lambda: True)

    def _steer(self, attempt: Callable[[], bool]) -> None:
        """Try to extend the reply. Close it if the `attempt` does not fit, and finish it if nothing can follow."""
        try:
            fits = attempt()
        except PostponedError:
            self._postponements += 1
            if self._postponements <= MOST_POSTPONEMENTS:
                raise
            fits = False
        except AmbiguityError:
            if self._closing is None:
                raise
            fits = False
        if not fits and self._closing is not None:
            self._add([OutputToken(token, TokenOrigin.FORCED, ReplyPart.CLOSING) for token in self._closing])
            self.finish, self.is_closed, self._closing = FinishReason.LENGTH, True, ()
        elif self.state is not None and self.state.is_finished and not self._has_prose and not self._may_be_cut():
            self.finish = FinishReason.STOP  # A pass to sample the stop token would be wasted.
        elif not self.room and not self.finish:
            self.finish = FinishReason.LENGTH
            self.is_closed = self._closing is not None and self.state is not None and not self.state.is_finished

    def _may_be_cut(self) -> bool:
        """Tell whether the text ends in a number, and one more pass can show if the model would have gone on."""
        grammar, due = self.grammar, self.due
        return bool(self._reports_wishes and self.room and grammar and due and grammar.ends_in_digit(due[-1].id))

    def _take(self, choose: Callable[[GrammarState | None], OutputToken]) -> bool:
        """Sample a token and file it under its part. Returns whether it fits."""
        is_masked = self.is_masked(self.state)
        if self.grammar and self.state and is_masked:
            self.grammar.count_sample(self.state)
        token = choose(self.state if is_masked else None)
        ends = token.id in self._stop_tokens
        if is_masked and self.grammar and not self.grammar.is_stop(token.id):
            return self._follow([token._replace(part=ReplyPart.STRUCTURE)])
        if ends or is_masked:
            self._add([token._replace(part=ReplyPart.STOP)])
            self.finish = FinishReason.STOP
        elif self.state is None or not self._follow([token._replace(part=ReplyPart.STRUCTURE)]):
            self._add([token])
            self.state = self._closing = None
        return True

    def _follow(self, tokens: list[OutputToken]) -> bool:
        """Take these tokens if they fit, and with them what is then forced, if that fits as well."""
        grammar = self.grammar
        assert grammar and self.state
        if (state := grammar.after(self.state, [token.id for token in tokens])) is None:
            return False
        room = self.room - len(tokens)
        forced = grammar.jump(state, tokens[-1].id if tokens else None).tokens[:room]
        for run in (forced, ()) if forced else ((),):
            end: GrammarState | None = grammar.after(state, run)
            assert end is not None
            closing = None if self._closing is None else grammar.closing(end, room - len(run))
            if closing is not None or self._closing is None:
                self._add(tokens + [OutputToken(token, TokenOrigin.FORCED, ReplyPart.STRUCTURE) for token in run])
                self.state, self._closing = end, closing
                return True
        return False

    def _add(self, tokens: list[OutputToken]) -> None:
        self.due += tokens
        self.room -= len(tokens)
