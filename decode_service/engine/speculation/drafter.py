"""Guesses a sequence's next tokens, for one pass to check. A guess stands only if it equals the sample.

A right guess saves the sequence a step, and so its share of what a step costs however few rows it has. A wrong one
wastes its rows. Guessing goes on for as long as that pays, by odds that are learned from the traffic. Every guess is
scored against the sample, also those that were not run, so backing off never stops the learning.

Say that a step's fixed cost equals that of 40 rows, and a row with logits costs 1.3. A sequence that is alone saves 40
with a right guess, so it guesses at odds above 3%. One of 32 saves 1.25, and needs odds above 51%.
"""

import logging
from collections import Counter

import numpy as np

from decode_service.engine.arrays import Record, Records
from decode_service.engine.messages import ReplyPart, TokenOrigin, kind_of
from decode_service.engine.persistent_batch import PersistentBatch
from decode_service.engine.scheduling.throttle import GrammarThrottle
from decode_service.engine.seats import PLAIN, Seats
from decode_service.engine.speculation.guesses import Sources, best_guess
from decode_service.engine.speculation.prompt_lookup import index_text, prefetch_matches, with_token
from decode_service.engine.structured.transitions import NO_EDGE, Transitions, find_edge, masking, use_masks
from guiderail_shared.closing.closer import PostponedError
from guiderail_shared.jit import Longs, bare_kernel, inline_kernel

# The kinds of a draft's tokens. A forced one needs no logits before it.
GUESSED, FORCED = (kind_of(origin, ReplyPart.STRUCTURE) for origin in (TokenOrigin.DRAFTED, TokenOrigin.FORCED))
MOST_DRAFTED = 48

_LOGIT_ROWS = 0.3  # What a row's logits cost, in rows.
_DONE, _NEEDS_MASKS = -2, -1  # Why a draft has stopped growing, unless it needs the edge of a token.
_log = logging.getLogger(__name__)


class Drafter:
    """Adds drafts to the rows that seats have been given.

    `free_rows` is the fixed cost of a step, in rows. With 0, nothing is guessed. A draft has up to `longest` tokens.
    """

    def __init__(
        self,
        batch: PersistentBatch,
        sources: Sources,
        free_rows: float,
        longest: int,
        throttle: GrammarThrottle,
        counts: Counter[str],
    ) -> None:
        self.sources, self.learns = sources, bool(free_rows)
        self._batch, self._free_rows, self._throttle, self._counts = batch, free_rows, throttle, counts
        self._misses = np.zeros((2, len(batch.seats.records)), np.int64)
        self._longest, self._failures = longest, 0

    def propose(self, order: Longs, rows: int, neighbours: int) -> int:
        """Draft for these seats in turn, and return how many of `rows` that took. `neighbours` share the step."""
        batch, left = self._batch, rows - _begin_drafts(self._batch.seats.records, order, rows, self._longest)
        while self._free_rows and len(order):
            arrays = self.sources, batch.transitions.arrays, batch.seats
            saving = self._free_rows / neighbours
            left, guesses, missed = _extend_drafts(*arrays, order, left, self._longest, saving, self._misses)
            self._counts["guesses"] += guesses
            misses = self._misses[:, :missed].T.tolist()
            order = np.array([index for index, need in misses if self._supply(index, need)], np.int64)
        return rows - left

    def _supply(self, index: int, need: int) -> bool:
        """Work out what a seat's draft needs to go on. A failure costs only speed."""
        with self._throttle.timing(self._batch.sequences[index].request.id):
            try:
                self._add_transitions(index, need)
                return True
            except PostponedError:
                pass
            except Exception:
                self._report_failure()
        return False

    def _add_transitions(self, index: int, need: int) -> None:
        grammar, record = self._batch.sequences[index].reply.grammar, self._batch.records[index]
        assert grammar
        table, node = self._batch.transitions, int(record["draft_node"])
        if need != _NEEDS_MASKS:
            # Kernels are about to stop for the rest too, and each stop costs about as much as the work.
            node = table.add_edge(grammar, node, need)
            if record["closes"]:
                table.find_closing(grammar, node, int(record["limit"] - record["drafted"]))
        if need == _NEEDS_MASKS or not (table.objects[node].was_loaded or table.objects[node].state.is_finished):
            table.load(grammar, node)

    def _report_failure(self) -> None:
        self._counts["draft_errors"] += 1
        self._failures += 1
        if self._failures.bit_count() == 1:  # A fault that recurs at every step must not flood the log.
            _log.exception("drafting has failed (%d in all), which costs speed but changes no reply", self._failures)


@bare_kernel
def _begin_drafts(records: Records, order: Longs, rows: int, longest: int) -> int:
    """Start each draft with the tokens that wait for their log-probabilities. Returns the rows that those take."""
    left = rows
    for index in order:
        seat: Record = records[index]
        if seat.start < seat.end == seat.length and not seat.awaited:
            # The last token of a finished reply is scored by the row before it, and need not be run.
            due = min(seat.decided - (seat.limit == seat.decided) - seat.length, longest, left)
            seat.end, left = seat.end + max(due, 0), left - max(due, 0)
        # A step that runs ahead of a draft gets none. Ahead of a lone sample, its placeholder is the first guess.
        follows = seat.start if seat.awaited else seat.end
        seat.chance = seat.start < seat.end and follows == seat.decided and (seat.length == follows or not seat.awaited)
        seat.drafted, seat.draft_node = seat.decided, seat.node
    return rows - left


@bare_kernel
def _extend_drafts(
    sources: Sources,
    table: Transitions,
    seats: Seats,
    order: Longs,
    rows: int,
    longest: int,
    saving: float,
    misses: Longs,
) -> tuple[int, int, int]:
    """Extend drafts as far as the tables go. Returns the rows left, the guesses made, and how many seats missed.

    Each of those has a column in `misses`, with its index and what it needs.
    """
    guesses = missed = 0
    for index in order:  # The look-ups of all seats then wait for memory together.
        if seats.records[index].chance:
            prefetch_matches(sources.lookup, seats.records[index], index_text(sources.lookup, seats, index))
    for index in order:
        seat: Record = seats.records[index]
        if seat.chance:
            end, most = seat.end, min(seat.end + rows, seat.limit - 1, seat.length + longest)
            need, count = _extend_draft(sources, table, seats, index, most, saving)
            rows, guesses = rows - (seat.end - end), guesses + count
            if need != _DONE:
                misses[0, missed], misses[1, missed] = index, need
                missed += 1
    return rows, guesses, missed


@inline_kernel
def _extend_draft(
    sources: Sources, table: Transitions, seats: Seats, index: int, most: int, saving: float
) -> tuple[int, int]:
    """Add the likeliest guess, and what that forces, while the expected `saving` is worth it.

    Returns why it stopped, and how many guesses it added.
    """
    seat, tokens, guesses = seats.records[index], seats.tokens[index], 0
    ending = index_text(sources.lookup, seats, index)
    for position in range(seat.decided, seat.drafted):
        ending = with_token(sources.lookup, ending, tokens[position])
    while seat.drafted < most:
        start = seat.drafted
        node = target = seat.draft_node = masking(table.nodes, seat, seat.draft_node)
        if node != PLAIN and not use_masks(table, node):
            return _NEEDS_MASKS, guesses
        token, odds = best_guess(sources, table, seat, node, ending, tokens[start - 1])
        chance, first, forced = seat.chance * odds, 0, 0
        if not _pays(chance, saving, 1) or sources.is_stop[token]:
            break
        if node != PLAIN:
            edge = find_edge(table.nodes, table.edges, node, token)
            if edge == NO_EDGE:
                return token, guesses
            target, first, forced = table.edges[edge].target, table.edges[edge].start, table.edges[edge].forced
            if table.nodes[target].is_finished or start + forced >= most or not _pays(chance, saving, 1 + forced):
                break
        for offset in range(1 + forced):
            tokens[start + offset] = table.forced[first + offset - 1] if offset else token
            seats.kinds[index, start + offset] = FORCED if offset else GUESSED
            ending = with_token(sources.lookup, ending, tokens[start + offset])
        seat.end = seat.drafted = start + 1 + forced
        seat.draft_node, seat.chance, guesses = target, chance, guesses + 1
    return _DONE, guesses


@bare_kernel
def _pays(chance: float, saving: float, rows: int) -> bool:
    return chance * saving >= (1 - chance) * (rows + _LOGIT_ROWS)
