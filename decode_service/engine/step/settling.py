"""Appends a step's samples to their seats, for as long as each draft has foreseen every token.

A kernel takes the routine samples. It stops a seat at any other: one that stops the reply or a thought, strains
the budget, is redirected, needs its log-probability, or has no edge yet. That one goes to the sequence's `ReplyState`,
and then the kernel goes on.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

import numpy as np

from decode_service.engine.arrays import Record, Records, has_bit
from decode_service.engine.messages import (
    FINISHES,
    KIND_BITS,
    EngineRequest,
    FinishReason,
    OutputToken,
    PackedOutputs,
    ReplyPart,
    TokenOrigin,
    kind_of,
)
from decode_service.engine.persistent_batch import PersistentBatch
from decode_service.engine.sampling import NO_MASK, NOT_SAMPLED, Samples, SamplingBatch, SamplingRow, Scores
from decode_service.engine.seats import PLAIN, Seats, code_at, decide
from decode_service.engine.sequence import Sample, Sequence
from decode_service.engine.speculation.drafter import FORCED, GUESSED, Drafter
from decode_service.engine.speculation.guesses import Sources, learn
from decode_service.engine.step.packing import Step
from decode_service.engine.structured.transitions import NO_EDGE, Transitions, allows, find_edge, use_masks
from guiderail_shared.jit import Ints, Longs, bare_kernel, kernel

_STRUCTURE = kind_of(TokenOrigin.SAMPLED, ReplyPart.STRUCTURE)
_IF_DRAFTED = GUESSED - _STRUCTURE  # What it adds to a sample's kind to have been guessed.
_STOPPED = FINISHES.index((FinishReason.STOP, False))
_NO_SCORES = Scores()

Isolating = Callable[[EngineRequest], AbstractContextManager[None]]


class Settlement(NamedTuple):
    """What came of a step."""

    outputs: PackedOutputs
    finished: list[Sequence]
    settled: int  # How many sequences go on,
    predicted: int  # and how many of those took their whole draft and just one more token.


class Settler:
    """Settles steps. `isolating` runs a block so that its failure is one request's alone."""

    def __init__(self, batch: PersistentBatch, drafter: Drafter, isolating: Isolating, counts: Counter[str]) -> None:
        self._batch, self._drafter, self._isolating, self._counts = batch, drafter, isolating, counts
        self._details = defaultdict[int, dict[int, OutputToken]](dict)

    def settle(self, step: Step, sampling: SamplingBatch, samples: Samples) -> Settlement:
        """Append a step's samples. A sequence that finishes keeps its seat until it is removed."""
        batch, drafter, parts = self._batch, self._drafter, step.parts
        _fill_placeholders(batch.seats, step.number, parts, step.rows, samples.tokens)
        stops, count = np.arange(2 * len(parts)).reshape(2, -1), len(parts)
        while count:
            arrays = batch.seats, batch.transitions.arrays, drafter.sources
            count, masked, banned = _take_routine(
                *arrays, drafter.learns, parts, step.rows, samples.tokens, stops, count
            )
            self._counts["masked_tokens"] += masked * len(drafter.sources.is_stop)
            self._counts["banned_tokens"] += banned
            for number in stops[1, :count].tolist():
                row = SamplingRow._make(step.rows.item(number))
                sequence = batch.sequences[row.seat]
                with self._isolating(sequence.request):
                    sample = self._sample(row, sampling.masks.item(number, 1) != NO_MASK, samples.tokens[:, number])
                    self._decide(sequence, row, sample, samples.scores.get(number, _NO_SCORES))
        numbers, settled, predicted = _report(batch.seats, step.number, parts, step.rows)
        finished = [batch.sequences[index] for index in batch.seats.records["finish"].nonzero()[0].tolist()]
        details, self._details = dict(self._details), defaultdict(dict)
        return Settlement(PackedOutputs(numbers.tobytes(), details), finished, settled, predicted)

    def _sample(self, row: SamplingRow, is_redirected: bool, tokens: Ints) -> Sample | None:
        token, ending, wish = tokens.tolist()
        if not row.is_sampled or row.is_forced or token == NOT_SAMPLED:
            return None
        if row.node == PLAIN:
            return Sample(None, token, row.expected, None, ending, None)
        node = self._batch.transitions.objects[row.node]
        intent = node.intent if is_redirected else None
        return Sample(node.state, token, row.expected, intent, ending, wish if row.needs_wish else None)

    def _decide(self, sequence: Sequence, row: SamplingRow, sample: Sample | None, scores: Scores) -> None:
        """Have a sequence's reply take one row, and write what it has decided to the seat."""
        batch, drafter, reply = self._batch, self._drafter, sequence.reply
        record = batch.records[row.seat]
        batch.pull_reply(sequence)
        if not reply.due:
            sequence.decide(sample)
            if reply.due:
                first, codes = reply.due[0], np.array([token.code for token in reply.due], np.int64)
                _append(batch.seats, batch.transitions.arrays, drafter.sources, drafter.learns, row.seat, codes)
                if reply.grammar and row.node != PLAIN and first.part == ReplyPart.STRUCTURE:
                    with suppress(Exception):  # It may look further than this reply had room to go.
                        batch.transitions.add_edge(reply.grammar, row.node, first.id)
            elif reply.grammar and row.node != PLAIN and not row.is_sampled and not reply.finish:
                batch.transitions.load(reply.grammar, row.node)  # If that kept it from being sampled, it raises again.
        taken = sequence.take(scores)
        for place, token in enumerate(taken, row.position - int(record["reported"])):
            if token.is_detailed:
                self._details[sequence.request.id][place] = token
        record["length"] = row.position + len(taken)
        batch.push_reply(sequence)


@bare_kernel
def _fill_placeholders(seats: Seats, step: int, parts: Records, rows: Records, samples: Ints) -> None:
    """Write down the token that each part ahead has run first. If it is not what was guessed, the draft is void."""
    for part in parts:
        seat: Record = seats.records[part.seat]
        if seat.serial == part.serial and seat.awaited > step:
            position, token = rows[seat.source].position, max(samples[0, seat.source], 0)
            if seats.tokens[part.seat, position] != token:
                seats.tokens[part.seat, position], seat.computed = token, position + 1


@bare_kernel
def _take_routine(
    seats: Seats,
    table: Transitions,
    sources: Sources,
    learns: bool,
    parts: Records,
    rows: Records,
    samples: Ints,
    stops: Longs,
    count: int,
) -> tuple[int, int, int]:
    """Take the routine samples of the first `count` parts that `stops[0]` lists.

    It then lists the parts that have stopped at a row, and `stops[1]` those rows. Returns how many have, how many masks
    were applied, and how many tokens those banned.
    """
    stopped = masked = banned = 0
    for turn in range(count):
        part: Record = parts[stops[0, turn]]
        seat = seats.records[part.seat]
        while part.next < part.end and seat.serial == part.serial and not seat.finish:
            number, row = part.next, rows[part.next]
            part.next += 1
            if row.position < seat.length:
                continue
            if row.position > min(seat.length, seat.computed):
                break
            token, wish = samples[0, number], samples[2, number]
            edge = _routine_edge(seats, table, row, token, wish)
            if edge == NO_EDGE and not _is_routine_text(seats, row, token):
                stops[0, stopped], stops[1, stopped], stopped = stops[0, turn], number, stopped + 1
                break
            if learns:
                learn(sources, table, seats, row.seat, token)
            if edge != NO_EDGE:
                masked, banned = masked + 1, banned + table.nodes[seat.node].banned
            _take(seats, table, row, token, edge)
    return stopped, masked, banned


@bare_kernel
def _is_routine_text(seats: Seats, row: Record, token: int) -> bool:
    """Tell whether a sample is plain text that simply goes on."""
    seat: Record = seats.records[row.seat]
    is_plain = row.is_sampled and row.node == PLAIN and seat.node == PLAIN and token >= 0
    return bool(is_plain and seat.decided + 1 < seat.routine_limit and not has_bit(seats.stops[row.seat], token))


@bare_kernel
def _routine_edge(seats: Seats, table: Transitions, row: Record, token: int, wish: int) -> int:
    """Return the edge of a masked sample, or `NO_EDGE` unless it is known and there is nothing to decide or report."""
    seat: Record = seats.records[row.seat]
    if not row.is_sampled or row.node == PLAIN or row.node != seat.node or token < 0:
        return NO_EDGE
    if row.needs_wish and wish != token and not (use_masks(table, row.node) and allows(table, row.node, wish)):
        return NO_EDGE
    edge = find_edge(table.nodes, table.edges, row.node, token)
    if edge == NO_EDGE:
        return NO_EDGE
    target, length = table.nodes[table.edges[edge].target], seat.decided + 1 + table.edges[edge].forced
    if target.is_finished:  # Prose may follow it, or a wish may show that a last number was cut.
        is_final = not seat.has_prose and not (seat.reports_wishes and target.follows_digit)
        return edge if is_final and length <= seat.routine_limit else NO_EDGE
    fits = length < seat.routine_limit and (not seat.closes or length + target.closing <= seat.limit)
    return edge if fits else NO_EDGE


@bare_kernel
def _take(seats: Seats, table: Transitions, row: Record, token: int, edge: int) -> None:
    """Append a routine sample, and what its edge forces if it has one."""
    seat: Record = seats.records[row.seat]
    kind = seat.kind if edge == NO_EDGE else _STRUCTURE
    decide(seats, row.seat, token, kind + _IF_DRAFTED * (token == row.expected))
    if edge != NO_EDGE:
        followed: Record = table.edges[edge]
        for offset in range(followed.forced):
            decide(seats, row.seat, table.forced[followed.start + offset], FORCED)
        seat.node = followed.target
        seat.finish = _STOPPED * table.nodes[seat.node].is_finished
    seat.length = seat.decided


@bare_kernel
def _append(seats: Seats, table: Transitions, sources: Sources, learns: bool, index: int, codes: Longs) -> None:
    """Add the tokens that a reply has decided on after one sample."""
    if learns:
        learn(sources, table, seats, index, codes[0] >> KIND_BITS)
    for code in codes:
        decide(seats, index, code >> KIND_BITS, code & (1 << KIND_BITS) - 1)


@kernel()
def _report(seats: Seats, step: int, parts: Records, rows: Records) -> tuple[Longs, int, int]:
    """Close a step's parts. Returns the numbers of its `PackedOutputs`, and the last two fields of its `Settlement`."""
    records, size, settled, predicted = seats.records, 0, 0, 0
    for part in parts:
        size += 4 + records[part.seat].length - records[part.seat].reported
    numbers, size = np.empty(size, np.int64), 0
    for part in parts:
        seat = records[part.seat]
        if seat.serial != part.serial:
            continue
        if seat.awaited == step:
            seat.awaited = 0
        if not seat.finish:
            end = rows[part.end - 1].position
            settled, predicted = settled + 1, predicted + (seat.length == end + 1 and seat.computed >= end)
        if seat.reported < seat.length or seat.finish:
            for number in (seat.id, seat.cached_tokens, seat.finish, seat.length - seat.reported):
                numbers[size], size = number, size + 1
            for position in range(seat.reported, seat.length):
                numbers[size], size = code_at(seats, part.seat, position), size + 1
            seat.reported = seat.length
    return numbers[:size], settled, predicted
