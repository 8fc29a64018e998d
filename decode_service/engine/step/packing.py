"""Packs the rows that the scheduler has marked in the seats into the input of a forward pass.

A seat that awaits an earlier step runs *ahead*. Its first row is a placeholder, `~n`, which the executor replaces with
the sample of wanted row `n` of that step. Whether that was of use shows only when the earlier step is settled:

    step 1   step 2   step 1 samples                step 2 is
    A B      ~1       B C                           kept: it ran C after A B, as the reply has it
    A B      ~1       X C                           dropped: it ran C after A B, but the reply is A X
    A        ~0       B, which then forces C D      dropped: it ran B, whose logits are of no use. B's slot is kept
"""

from typing import NamedTuple

import numpy as np

from decode_service.batch import ForwardBatch
from decode_service.engine.arrays import Record, Records, record_type
from decode_service.engine.messages import MODES
from decode_service.engine.sampling import SamplingRow
from decode_service.engine.seats import Seats
from decode_service.engine.speculation.drafter import GUESSED
from guiderail_shared.jit import Ints, Longs, bare_kernel, kernel


class Part(NamedTuple):
    """The record of one seat's wanted rows in a step."""

    seat: int
    serial: int  # That of the seat, for as long as these rows can serve it.
    first: int
    end: int
    next: int  # The row to settle next.


_PART, _ROW, _MODES = record_type(Part), record_type(SamplingRow), len(MODES)


class Step(NamedTuple):
    """A forward pass, and whose its wanted rows are."""

    number: int
    batch: ForwardBatch
    parts: Records
    rows: Records  # Of `SamplingRow`s, which have only their seats and positions until they are prepared.
    rows_by_mode: Longs


def pack(seats: Seats, order: Longs, slots: Ints, number: int) -> Step | None:
    """Make the step with this number, giving the new rows these slots. Returns None if nothing is scheduled."""
    (tokens, positions, own_slots, starts), wanted, changed, parts, rows, by_mode = _pack(seats, order, slots, number)
    batch = ForwardBatch(tokens, positions, own_slots, starts, seats.page_table.reshape(-1), changed, wanted)
    return Step(number, batch, parts, rows, by_mode) if len(tokens) else None


@kernel()
def _pack(seats: Seats, order: Longs, slots: Ints, number: int) -> tuple[Ints, Ints, Ints, Records, Records, Longs]:
    records, tokens, kinds, page_table, synced, _ = seats
    row_count = change_count = 0
    for index in order:
        seat = records[index]
        if seat.start < seat.end:
            synced[index] = min(synced[index], seat.held)
            row_count, change_count = row_count + seat.end - seat.start, change_count + seat.end - synced[index]
    inputs, changed = np.empty((4, row_count), np.int32), np.empty(change_count, np.int32)
    wanted, rows, parts = np.empty(row_count, np.int32), np.zeros(row_count, _ROW), np.empty(len(order), _PART)
    by_mode, row, change, taken, wanted_count, part_count = np.zeros(_MODES, np.int64), 0, 0, 0, 0, 0
    for index in order:
        seat = records[index]
        if seat.start == seat.end:
            continue
        base, first = index * page_table.shape[1], wanted_count
        for position in range(seat.held, seat.end):
            page_table[index, position], taken = slots[taken], taken + 1
        for position in range(synced[index], seat.end):
            changed[change], change = base + position, change + 1
        for position in range(seat.start, seat.end):
            is_placeholder = seat.awaited and position == seat.start
            inputs[0, row] = ~seat.source if is_placeholder else tokens[index, position]
            inputs[1, row], inputs[2, row], inputs[3, row] = position, page_table[index, position], base
            if is_placeholder or _needs_logits(seat, position + 1, kinds[index, position + 1]):
                wanted[wanted_count], rows[wanted_count].seat, rows[wanted_count].position = row, index, position + 1
                wanted_count += 1
            row += 1
        if wanted_count > first:
            part: Record = parts[part_count]
            part.seat, part.serial, part.first, part.end, part.next = index, seat.serial, first, wanted_count, first
            seat.awaited, part_count = number, part_count + 1
        by_mode[seat.mode] += seat.end - seat.start
        synced[index] = seat.computed = seat.held = seat.start = seat.end
    assert taken == len(slots)
    return inputs, wanted[:wanted_count], changed, parts[:part_count], rows[:wanted_count], by_mode


@bare_kernel
def _needs_logits(seat: Record, position: int, kind: int) -> bool:
    """Tell whether the token at a position is to be sampled or scored."""
    return bool(position >= seat.length and (position == seat.end or kind == GUESSED or seat.alternatives >= 0))
