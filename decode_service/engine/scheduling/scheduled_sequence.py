"""Follows one sequence's part in one step, from its scheduling until it is settled.

Its rows are the sequence's pending tokens and then a draft. Each sample is taken while it equals the draft's next
token. Say that a reply so far ends in `A`, and the draft is `B C`:

    rows      A B C
    samples   B X Y     The reply gains B and X. Y followed a wrong guess, so it is dropped, and C's slot is freed.

A part that runs *ahead* is scheduled before the sequence's earlier part is settled. Its first row is a placeholder,
`~n`, which the executor replaces with the sample of wanted row `n` of the step before. Whether that was of use shows
only when the earlier part is settled:

    step 1   step 2   step 1 samples                step 2 is
    A B      ~1       B C                           kept: it ran C after A B, as the reply has it
    A B      ~1       X C                           dropped: it ran C after A B, but the reply is A X
    A        ~0       B, which then forces C D      dropped: it ran B, whose logits are of no use. B's slot is kept
"""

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
    """One sequence's rows in a step: its next pending tokens, and then its draft's.

    A chunk that does not end the prompt samples nothing, so its draft has no positions. In a part that runs ahead,
    `tokens` has only a guess at the token that the placeholder will stand for.
    """

    sequence: Sequence
    tokens: list[int]
    draft: Draft
    base: int  # The position of the draft's first token.
    source: int | None = None  # If it runs ahead: the wanted row of the step before that gives its token.
    ahead: "ScheduledSequence | None" = None
    logit_rows: dict[int, int] = field(default_factory=dict)  # By draft position: its wanted row.
    sampling_rows: dict[int, SamplingRow] = field(default_factory=dict)

    @property
    def length(self) -> int:
        """How many rows it takes."""
        return len(self.tokens) + len(self.draft.tokens)

    def span(self, wanted: int) -> SequenceRows:
        """Lay out its rows for the batch, in which `wanted` rows with logits come before its own."""
        self.logit_rows = {offset: row for row, offset in enumerate(self.draft.positions, wanted)}
        tokens = self.tokens if self.source is None else [~self.source]
        rows = [len(tokens) - 1 + offset for offset in self.logit_rows]
        return SequenceRows(tokens + self.draft.tokens, self.sequence.lease.slots, rows)

    def prepare_sampling(self) -> None:
        """Build the mask and settings of each draft position, as far as the grammar follows."""
        sequence, reply, guessed = self.sequence, self.sequence.reply, self.draft.tokens
        first, state = len(sequence.tokens) - self.base, reply.state
        # A real fault will show again, and be reported, when the sequence gets there.
        with suppress(Exception):
            for offset in range(first, max(self.draft.positions) + 1):
                is_due = offset - first < len(reply.due)
                expected = reply.due[offset - first].id if is_due else guessed[offset] if offset < len(guessed) else 0
                masked = state if reply.is_masked(state) and not is_due else None
                if offset in self.draft.positions:
                    self.sampling_rows[offset] = self._sampling_row(guessed[first:offset], masked, expected)
                if reply.grammar and state and not is_due and offset < len(guessed):
                    state = reply.grammar.after(state, [expected])
                    if masked and not state:
                        return

    def _sampling_row(self, guessed: list[int], state: GrammarState | None, expected: int) -> SamplingRow:
        request, tokens, grammar = self.sequence.request, self.sequence.tokens, self.sequence.reply.grammar
        if not (grammar and state):
            return SamplingRow.of(request, tokens, guessed, expected=expected)
        previous = (guessed or tokens)[-1] if guessed or len(tokens) > len(request.prompt) else None
        return SamplingRow.of(
            request, tokens, guessed, state, grammar.mask(state), expected, grammar.redirect(state, previous)
        )

    def settle(self, launched: ForwardPass, drafter: Drafter) -> None:
        """Append the samples to the sequence, for as long as the draft has foreseen every token."""
        sequence, draft = self.sequence, self.draft
        offset = len(sequence.tokens) - self.base
        while offset in draft.positions and not sequence.is_finished:
            guess = draft.tokens[offset] if offset < len(draft.tokens) else None
            sequence.advance(self.sampling_rows.get(offset), launched.result(self.logit_rows[offset]), guess)
            if not (new := sequence.tokens[self.base + offset :]):
                return
            drafter.learn(draft.positions[offset], new[0])
            if new != draft.tokens[offset : offset + len(new)]:
                return
            offset += len(new)

    def reconcile(self, launched: ForwardPass) -> tuple[int, "ScheduledSequence | None"]:
        """Once settled, return how many slots hold the right tokens, and the part ahead if it is kept."""
        own, run, ahead = self.sequence.tokens[self.base :], self.draft.tokens, self.ahead
        if ahead and len(own) > len(run) and own[: len(run)] == run:
            assert ahead.source is not None
            token = launched.result(ahead.source).token
            if [token] != ahead.tokens:
                ahead.draft = Draft([], {0: DraftPosition()})
            run = [*run, token, *ahead.draft.tokens]
        right = common_length(own, run)
        serves = ahead and right == len(own) and self.base + right - ahead.base in ahead.draft.positions
        return self.base + right, ahead if serves and not self.sequence.is_finished else None

    @property
    def was_predicted(self) -> bool:
        """Whether the sequence, once settled, went on with the whole draft and just one more token."""
        return self.sequence.tokens[self.base : -1] == self.draft.tokens
