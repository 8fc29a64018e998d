"""Decides where the states of a recurrent model are: one for each seat, and a bounded number saved beside the tree.

A state cannot be cut back, so a cached prefix serves only as far as a saved state. A slot of the tree stands for one
prefix, so states are kept by slot, and go when their slot is evicted. They are saved where prompts are seen to part, at
the end of each chunk of a prompt, and where a sequence leaves the batch. Say that three prompts arrive together:

    step 1   a b c d e      Runs. The others share "a b c", which is being computed, so its state is saved.
    step 2   a b c x        Both start from that state, at the very token where they part.
             a b c y z

Had they come after step 1, the second would have run "a b c" again, into the tree's own slots, and saved the state.

A seat's state takes in only tokens that can no longer be taken back: the decided ones but the last, which may be run
again for its logits. The inputs of later rows wait in the seat's ring. Each step replays those of them that have stood,
so a wrong guess, or a step that ran ahead in vain, leaves nothing to undo.
"""

from collections import OrderedDict

import numpy as np

from decode_service.batch import NO_STATE, RING, ForwardBatch, Scan
from decode_service.config import Capacity
from decode_service.engine.cache.radix import Lease, RadixCache
from decode_service.engine.seats import Seats
from decode_service.engine.sequence import Sequence
from guiderail_shared.jit import Ints

LONGEST_DRAFT = RING - 2  # The ring also holds the last decided token, and one that runs ahead.

_WORTHY_TOKENS = 32  # A state where prompts part is protected at once if it spares so many.


class SavedStates:
    """Keeps states by the slot of their last token.

    Most are never read, so eviction is a segmented LRU: a state is on probation until it is, and up to three quarters
    of them may be protected.
    """

    def __init__(self, states: range, slots: int) -> None:
        self.after: Ints = np.full(slots, NO_STATE, np.int32)  # By slot.
        self.free = list(states)
        self._most_protected = 3 * len(states) // 4
        self._probation, self._protected = OrderedDict[int, int](), OrderedDict[int, int]()  # Each state's slot.

    def take(self, needed: set[int]) -> int | None:
        """Return a state that holds nothing, evicting one that is not `needed` if need be."""
        if not self.free:
            oldest = (
                slot for tier in (self._probation, self._protected) for one, slot in tier.items() if one not in needed
            )
            if (slot := next(oldest, None)) is None:
                return None
            self.forget(np.array([slot]))
        return self.free.pop()

    def keep(self, state: int, slot: int) -> None:
        self.after[slot], self._probation[state] = state, slot

    def protect(self, state: int) -> None:
        """Note that a state has been of use."""
        self._protected[state] = self._remove(state)
        if len(self._protected) > self._most_protected:
            self._probation.update([self._protected.popitem(last=False)])

    def forget(self, slots: Ints) -> None:
        """Free the states of these slots."""
        states = self.after[slots]
        for state in states[states != NO_STATE].tolist():
            self.after[self._remove(state)] = NO_STATE
            self.free.append(state)

    def _remove(self, state: int) -> int:
        return (self._probation if state in self._probation else self._protected).pop(state)


class StateCache:
    """Tells the scheduler where a prompt can start, and each pass which states to read and to write."""

    def __init__(self, capacity: Capacity, tree: RadixCache, seats: Seats) -> None:
        count = len(seats.records)
        self._tree, self._seats, self._count = tree, seats, capacity.states
        self._saved = SavedStates(range(count, capacity.states), capacity.slots)
        tree.on_evict = self._saved.forget
        # By seat: its own state, the one that its next rows start from, and how many tokens that has taken in.
        self._own, self._sources, self._taken = np.arange(count), np.full(count, NO_STATE), np.zeros(count, np.int64)
        self._claims: dict[Lease, int] = {}  # The saved state at the end of a lease, until its rows are scheduled.
        # Of the step that is being scheduled: the states, the slots of the tree that it computes, and its chunks' last.
        self._read, self._written = set[int](), set[int]()
        self._is_computed, self._chunks = np.zeros(capacity.slots, np.bool_), list[Ints]()

    def catch_up(self, sequence: Sequence) -> None:
        """Extend a sequence's lease as far as the deepest saved state that it can read."""
        states = self._saved.after[self._cached_ahead(sequence)]
        for offset in np.flatnonzero(states != NO_STATE)[::-1].tolist():
            if (state := int(states[offset])) not in self._written:
                self._tree.share(sequence.lease, sequence.tokens[: sequence.computed + offset + 1])
                self._claims[sequence.lease] = state
                return

    def release(self, lease: Lease) -> None:
        """Drop the claim of a lease that is being emptied."""
        self._claims.pop(lease, None)

    def last_in_progress(self, sequence: Sequence) -> int | None:
        """Return the last slot that this step computes for others, of those that a sequence has yet to reach."""
        if not self._chunks:
            return None
        ahead = self._cached_ahead(sequence)
        computed = ahead[self._is_computed[ahead]]
        return int(computed[-1]) if len(computed) else None

    def save(self, slot: int) -> bool:
        """Have this step save the state after a slot that it computes. Tells whether there was room."""
        if self._saved.after[slot] == NO_STATE:
            if (state := self._take()) is None:
                return False
            self._saved.keep(state, slot)
            self._written.add(state)
        return True

    def begin_chunk(self, sequence: Sequence, start: int) -> None:
        """Note that a sequence's rows are scheduled from `start` on."""
        if (state := self._claims.pop(sequence.lease, None)) is not None:
            self._sources[sequence.seat], self._taken[sequence.seat] = state, start
            self._read.add(state)
            self._saved.protect(state)

    def share_chunk(self, sequence: Sequence, start: int, end: int) -> None:
        """Hand the tree a sequence's tokens up to `end`, and save a state if they part there from what it has."""
        fork = self._tree.match(sequence.lease.salt, sequence.tokens[:-1])
        self._tree.share(sequence.lease, sequence.tokens[:end])
        if len(slots := sequence.lease.slots[start:end]):
            self._is_computed[slots] = True
            self._chunks.append(slots)
        if (
            start < fork <= end
            and self.save(slot := sequence.lease.slots.item(fork - 1))
            and fork - start >= _WORTHY_TOKENS
        ):
            self._saved.protect(self._saved.after.item(slot))

    def end_step(self, prefilling: list[Sequence]) -> None:
        """Save the states that prompts without rows will need, and then, if there is room, those that others might."""
        for sequence in prefilling:
            if (slot := self.last_in_progress(sequence)) is not None:
                self.save(slot)
        for slots in self._chunks:
            self.save(slots.item(-1))
            self._is_computed[slots] = False
        self._chunks.clear()

    def mark(self, batch: ForwardBatch) -> ForwardBatch:
        """Add a batch's scans and saves. It must then be run."""
        firsts = np.flatnonzero(np.diff(batch.starts, prepend=-1))
        seats, counts = (
            batch.starts[firsts] // self._seats.page_table.shape[1],
            np.diff(firsts, append=len(batch.starts)),
        )
        starts, taken, own = batch.positions[firsts], self._taken[seats], self._own[seats]
        final = np.minimum(starts + counts, self._seats.records["length"][seats] - 1)
        assert (taken <= starts).all() and (starts + counts - final <= RING).all()  # Kernels check no bounds.
        replayed = starts - taken
        scans = Scan(
            firsts,
            counts,
            replayed,
            np.cumsum(replayed) - replayed,
            final - taken,
            self._sources[seats],
            own,
            seats,
            taken,
        )
        self._sources[seats], self._taken[seats] = own, final
        self._read.clear()
        self._written.clear()
        return batch._replace(scans=np.stack(scans, 1, dtype=np.int32).ravel(), saves=self._saved.after[batch.slots])

    def leave(self, seat: int, lease: Lease) -> None:
        """Save the state of a seat that is being emptied. Its lease must have been shared with the tree."""
        self.release(lease)
        taken = self._taken.item(seat)
        if taken and self._saved.after[lease.slots[taken - 1]] == NO_STATE and (spare := self._take()) is not None:
            self._saved.keep(self._own.item(seat), lease.slots.item(taken - 1))
            self._own[seat] = spare
        self._sources[seat], self._taken[seat] = NO_STATE, 0

    def audit(self, leases: list[Lease]) -> None:
        """Given all live leases, raise unless every state has one owner, and every saved one a slot of the tree."""
        (slots,) = np.nonzero(self._saved.after != NO_STATE)
        states = sorted([*self._own, *self._saved.free, *self._saved.after[slots]])
        assert states == list(range(self._count))
        assert set(slots) <= set(self._tree.cached_slots()) and set(self._claims) <= set(leases)

    def _cached_ahead(self, sequence: Sequence) -> Ints:
        return self._tree.find(sequence.lease.salt, sequence.tokens[:-1])[sequence.computed :]

    def _take(self) -> int | None:
        return self._saved.take({*self._read, *self._written, *self._claims.values()})
