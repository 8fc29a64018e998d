"""Decides which tokens go into the next step. It counts slots and rows, and knows no tensors.

A sequence that needs no more than an even share of the rows, as one that is decoding does, always gets them. Drafts may
take half of what is left. The rest goes to long prompts, in equal parts for each key. Within a key the shortest request
goes first, but the oldest is sure of half.

A slot may be given out again while a step that uses it is in flight, because steps take effect in order.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection

import numpy as np

from decode_service.batch import ForwardBatch
from decode_service.config import Capacity
from decode_service.engine.arrays import Record, Records
from decode_service.engine.messages import Owner
from decode_service.engine.persistent_batch import PersistentBatch
from decode_service.engine.scheduling.adapters import AdapterTurns
from decode_service.engine.scheduling.admission import Admission
from decode_service.engine.seats import Seats
from decode_service.engine.sequence import Sequence
from guiderail_shared.jit import Ints, Longs, kernel

_CALM_STEPS = 1_000  # After running out of memory, steps stay small for at least so long.

Propose = Callable[[Longs, int, int], int]  # As `Drafter.propose`.


class Scheduler(Admission):
    """Shares each step's budget of rows among decoding, drafts and chunked prefill."""

    def __init__(self, capacity: Capacity, batch: PersistentBatch, max_loras: int = 0) -> None:
        super().__init__(capacity, batch)
        self.adapters = AdapterTurns(max_loras, capacity)
        self._rows, self._calm_steps = capacity.max_num_batched_tokens, 0

    def remove(self, sequence: Sequence) -> None:
        super().remove(sequence)
        # Waiting for a request to end ensures progress between two failures.
        if sequence.is_finished and self._calm_steps > _CALM_STEPS:
            self._rows, self._calm_steps = min(2 * self._rows, self._capacity.max_num_batched_tokens), 0

    def reset_after_oom(self, rows: int) -> None:
        """Empty the batch and the cache after a failed step. Later steps have at most `rows` rows, unless that is 0."""
        while self.running:
            self.preempt(self.running[-1])
        self.empty_cache()
        self.batch.seats.synced[:] = 0  # The failed step's changes to the page table may not have arrived.
        self._rows, self._calm_steps = rows or self._capacity.max_num_batched_tokens, 0

    def schedule(self, propose: Propose, throttled: Collection[int] = ()) -> Ints:
        """Mark the next step's rows in the seats, and return slots for those that have none yet.

        The step must then be run, since others may count on the slots it fills.
        """
        self._calm_steps += 1
        self.fill(self._places)
        resting = [one.seat for one in self.running if one.request.id in throttled] if throttled else []
        resting = [*{*resting, *self.adapters.assign(self.running)}]
        share = self._rows // max(len(self.running) - len(resting), 1)
        decoding, stragglers, rows = _schedule_decoding(
            self.batch.seats.records, np.array(resting, np.int64), share, self.cache.available, len(self.running)
        )
        own_slots = self.cache.take(rows)
        short, long = self._sort_by_need([one for one in self.prefilling if one.seat not in resting], stragglers, share)
        spare = self._rows - rows - _pending(short)
        for_drafts = spare - min(sum(map(_pending, long.values())), spare - spare // 2)
        draft_slots = self._draft(decoding, for_drafts, propose)
        left = self._rows - rows - len(draft_slots)
        for one in short:
            left -= self._schedule_chunk(one, share)
        for served, prompts in enumerate(sorted(long.values(), key=_pending)):
            left -= self._schedule_prompts(prompts, -(-left // (len(long) - served)))
        if self.states:
            self.states.end_step(self.prefilling)
        chunked = [one.seat for prompts in (short, *long.values()) for one in prompts if one.is_decoding]
        return np.concatenate([own_slots, draft_slots, self._draft(np.array(chunked, np.int64), left, propose)])

    def mark(self, batch: ForwardBatch) -> ForwardBatch:
        """Add the adapters and the recurrent states to the batch that has been scheduled."""
        batch = self.adapters.mark(batch)
        return self.states.mark(batch) if self.states else batch

    def free_void_slots(self) -> None:
        """Take back the slots of wrong guesses."""
        self.cache.give_back(_take_void_slots(self.batch.seats))

    def _sort_by_need(
        self, prompts: list[Sequence], stragglers: Longs, share: int
    ) -> tuple[list[Sequence], dict[str, list[Sequence]]]:
        """Return the prompts that need no more than their share, and by key the others, with long forced texts."""
        short, long = list[Sequence](), defaultdict[str, list[Sequence]](list)
        for one in (*map(self.batch.sequences.__getitem__, stragglers.tolist()), *prompts):
            self.batch.pull_lease(one)
            self.catch_up(one)
            (short if one.pending <= share else long[one.owner.caller]).append(one)
        return short, long

    def _draft(self, seats: Longs, rows: int, propose: Propose) -> Ints:
        """Add drafts of at most so many rows in all, and take their slots. Each running sequence keeps a slot."""
        rows = max(min(rows, self.cache.available - len(self.running)), 0)
        neighbours = min(len(self.running) + len(self.waiting), self._places)  # Who is likely to share the next steps.
        return self.cache.take(propose(seats, rows, neighbours) if len(seats) else 0)

    def _schedule_prompts(self, prompts: list[Sequence], rows: int) -> int:
        """Share rows among one key's long prompts, which come oldest first. Returns how many they take."""
        sizes, oldest, left = Counter[Owner](), prompts[0], rows
        for one in prompts:
            sizes[one.owner] += one.pending
        kept = min(sum(size for size in sizes.values() if size < sizes[oldest.owner]), rows // 2)
        for one in (oldest, *sorted(prompts[1:], key=lambda one: sizes[one.owner])):
            if left:
                left -= self._schedule_chunk(one, left - kept)
            kept = 0
        return rows - left

    def _schedule_chunk(self, sequence: Sequence, rows: int) -> int:
        """Give a sequence's pending tokens up to `rows` rows, and return how many they take."""
        self.catch_up(sequence)
        start, prompt = sequence.computed, len(sequence.request.prompt)
        if not (count := min(sequence.pending, rows, self.cache.available)):
            return 0
        samples, shares = count == sequence.pending, start < prompt and not sequence.is_decoding
        if self.states:
            if shares and (slot := self.states.last_in_progress(sequence)) is not None:
                if self.states.save(slot):
                    return 0  # It starts from that state in the next step.
                shares = False  # No two rows of a step may have one slot.
            self.states.begin_chunk(sequence, start)
        self.cache.grow(sequence.lease, count)
        # Sharing before computing lets a later request in this same step skip these tokens.
        if shares and self.states:
            self.states.share_chunk(sequence, start, start + count - samples)
        elif shares:
            self.cache.share(sequence.lease, sequence.tokens[: start + count - samples])
        sequence.computed_in_all += count
        if samples and sequence.cached_tokens is None:
            sequence.cached_tokens = min(max(len(sequence.tokens) - sequence.computed_in_all, 0), prompt)
        if samples and not sequence.is_decoding:
            self.prefilling.remove(sequence)
        self.batch.schedule_chunk(sequence, start)
        return count

    @property
    def _places(self) -> int:
        return min(self._capacity.max_num_seqs, self._rows)


def _pending(sequences: list[Sequence]) -> int:
    return sum(one.pending for one in sequences)


@kernel()
def _schedule_decoding(
    records: Records, resting: Longs, share: int, slots: int, running: int
) -> tuple[Longs, Longs, int]:
    """Give each decoding seat a row for each pending token, oldest first, while there are slots.

    Returns those seats, the ones that need more than their share, and the number of rows. A seat that awaits a step
    gets one row, to run ahead from the token being sampled. That may prove useless, so it leaves the others a slot.
    """
    serials = np.array([seat.serial * seat.is_decoding for seat in records])
    for index in resting:
        serials[index] = 0
    order, stragglers, rows, scheduled, skipped = np.argsort(serials), np.empty_like(serials), 0, 0, 0
    for index in order[(serials == 0).sum() :]:
        seat: Record = records[index]
        need = seat.length - seat.computed
        if seat.awaited:
            need = int(seat.source >= 0 and seat.computed + 1 < seat.limit and slots - rows > running)
        if need > share:
            stragglers[skipped], skipped = index, skipped + 1
        elif need and rows < slots:
            seat.start, seat.end = seat.computed, seat.computed + min(need, slots - rows)
            rows += seat.end - seat.start
            order[scheduled], scheduled = index, scheduled + 1
    return order[:scheduled], stragglers[:skipped], rows


@kernel()
def _take_void_slots(seats: Seats) -> Ints:
    """Take from each decoding seat the slots past its computed tokens.

    Unless a step is still to sample for it, its last token counts as not computed, since that is run for its logits.
    """
    records, page_table, count = seats.records, seats.page_table, 0
    for seat in records:
        if seat.is_decoding:
            seat.computed = seat.computed if seat.awaited else min(seat.computed, seat.length - 1)
            count += seat.held - seat.computed
    slots = np.empty(count, np.int32)
    for index, seat in enumerate(records):
        while seat.is_decoding and seat.held > seat.computed:
            seat.held, count = seat.held - 1, count - 1
            slots[count] = page_table[index, seat.held]
    return slots
