"""One sequence's part in one step, from its launch until it is settled."""

from contextlib import suppress
from dataclasses import dataclass, field

from decode_service.batch import SequenceRows
from decode_service.engine.cache.radix import common_length
from decode_service.engine.executor import ForwardPass
from decode_service.engine.sampling import SamplingRow
from decode_service.engine.sequence import Sequence
from decode_service.engine.speculation.drafter import Draft, Drafter, DraftPosition
from guiderail_shared.matcher.states import GrammarState


@dataclass(eq=False)
class ScheduledSequence:
    """The sequence's next pending tokens, and then the draft's. A mere chunk's draft has no places.

    Work that runs *ahead* is planned before the sequence's earlier work is settled. Its one token is whatever that work
    draws at its last place, and `tokens` only has a guess at it.
    """

    sequence: Sequence
    tokens: list[int]
    draft: Draft
    base: int  # The position of the draft's first token.
    source: int | None = None  # If it runs ahead: the wanted row of the step before that gives its token.
    ahead: "ScheduledSequence | None" = None
    rows: dict[int, int] = field(default_factory=dict)  # For each place, its index among the step's wanted rows.
    draws: dict[int, SamplingRow] = field(default_factory=dict)

    @property
    def length(self) -> int:
        """The rows that it takes."""
        return len(self.tokens) + len(self.draft.tokens)

    def span(self, wanted: int) -> SequenceRows:
        """`wanted` rows of the step come before its own."""
        self.rows = {place: row for row, place in enumerate(self.draft.places, wanted)}
        tokens = self.tokens if self.source is None else [~self.source]
        rows = [len(tokens) - 1 + place for place in self.rows]
        return SequenceRows(tokens + self.draft.tokens, self.sequence.lease.slots, rows)

    def prepare_draws(self) -> None:
        """From where the sequence now stands, for as far as its grammar can follow the draft."""
        sequence, reply, guessed = self.sequence, self.sequence.reply, self.draft.tokens
        first, state = len(sequence.tokens) - self.base, reply.state
        # A real fault will show again, and be reported, when the sequence gets there.
        with suppress(Exception):
            for place in range(first, max(self.draft.places) + 1):
                is_due = place - first < len(reply.due)
                expected = reply.due[place - first].id if is_due else guessed[place] if place < len(guessed) else 0
                masked = state if reply.is_masked(state) and not is_due else None
                if place in self.draft.places:
                    self.draws[place] = self._draw(guessed[first:place], masked, expected)
                if reply.grammar and state and not is_due and place < len(guessed):
                    state = reply.grammar.after(state, [expected])
                    if masked and not state:
                        return

    def _draw(self, guessed: list[int], state: GrammarState | None, expected: int) -> SamplingRow:
        request, tokens, grammar = self.sequence.request, self.sequence.tokens, self.sequence.reply.grammar
        if not (grammar and state):
            return SamplingRow.of(request, tokens, guessed, expected=expected)
        previous = (guessed or tokens)[-1] if guessed or len(tokens) > len(request.prompt) else None
        return SamplingRow.of(
            request, tokens, guessed, state, grammar.mask(state), expected, grammar.redirect(state, previous)
        )

    def settle(self, launched: ForwardPass, drafter: Drafter) -> None:
        """Go from place to place, for as long as the draft has foreseen every token."""
        sequence, draft = self.sequence, self.draft
        place = len(sequence.tokens) - self.base
        while place in draft.places and not sequence.is_finished:
            guess = draft.tokens[place] if place < len(draft.tokens) else None
            sequence.advance(self.draws.get(place), launched.outcome(self.rows[place]), guess)
            if not (new := sequence.tokens[self.base + place :]):
                return
            drafter.learn(draft.places[place], new[0])
            if new != draft.tokens[place : place + len(new)]:
                return
            place += len(new)

    def outlook(self, launched: ForwardPass) -> tuple[int, "ScheduledSequence | None"]:
        """Once settled: how many slots hold the sequence's own tokens, and the work ahead if that can serve."""
        own, run, ahead = self.sequence.tokens[self.base :], self.draft.tokens, self.ahead
        if ahead and len(own) > len(run) and own[: len(run)] == run:
            assert ahead.source is not None
            token = launched.outcome(ahead.source).token
            if [token] != ahead.tokens:
                ahead.draft = Draft([], {0: DraftPosition()})
            run = [*run, token, *ahead.draft.tokens]
        right = common_length(own, run)
        serves = ahead and right == len(own) and self.base + right - ahead.base in ahead.draft.places
        return self.base + right, ahead if serves and not self.sequence.is_finished else None

    @property
    def is_foreseen(self) -> bool:
        """Once settled: whether the sequence went on with the whole draft and just one more token."""
        return self.sequence.tokens[self.base : -1] == self.draft.tokens
