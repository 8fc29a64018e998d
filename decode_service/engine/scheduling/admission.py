"""Decides which sequences hold a place in the batch, and with it slots in the pool.

Places are shared max-min, first among keys and then among the API requests of a key: whoever holds the fewest is
admitted next, and may take a place, or slots, from one who holds at least two more. A lone request thus fills the
batch, and a newcomer gets in at the next step. Giving way is cheap, since what was computed stays in the radix cache
while there is room.
"""

import itertools
from collections import Counter

import numpy as np

from decode_service.config import Capacity
from decode_service.engine.cache.radix import Lease, RadixCache
from decode_service.engine.cache.states import StateCache
from decode_service.engine.messages import Owner
from decode_service.engine.persistent_batch import PersistentBatch
from decode_service.engine.scheduling.waiting import WaitingQueue
from decode_service.engine.sequence import Sequence

PATIENCE = 32  # How many later arrivals may be admitted before a request.


class Admission:
    """Moves sequences between `waiting` and `running`, which is in the order of admission."""

    def __init__(self, capacity: Capacity, batch: PersistentBatch) -> None:
        self._capacity, self.batch = capacity, batch
        self.empty_cache()
        self.running: list[Sequence] = []
        self.prefilling: list[Sequence] = []  # Those of them that are not yet decoding.
        self.waiting = WaitingQueue()
        self.preemptions = 0
        self._by_caller, self._by_owner = Counter[str](), Counter[Owner]()
        self._arrivals = itertools.count()
        self._are_leases_current = False

    def empty_cache(self) -> None:
        """Start with nothing cached. No sequence may be running."""
        self.cache = RadixCache(self._capacity.slots)
        self.states = StateCache(self._capacity, self.cache, self.batch.seats) if self._capacity.saved_states else None

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch or the queue. Its tokens stay in the cache."""
        if (seat := sequence.seat) is None:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        if not sequence.is_decoding:
            self.prefilling.remove(sequence)
        self._count(sequence.owner, -1)
        computed = self.batch.unseat(sequence)
        self.cache.share(sequence.lease, sequence.tokens[:computed])
        if self.states:
            self.states.leave(seat, sequence.lease)
        self.cache.release(sequence.lease)

    def preempt(self, sequence: Sequence) -> None:
        """Put a running sequence back at the front of the queue."""
        self.remove(sequence)
        sequence.overtaken = PATIENCE
        self.waiting.put_back(sequence)
        self.preemptions += 1

    def pause(self, owner: Owner, is_paused: bool) -> None:
        """Keep an API request's sequences out of the batch, or let them in again."""
        if not is_paused:
            self.waiting.paused.discard(owner)
            return
        self.waiting.paused.add(owner)
        for sequence in [one for one in reversed(self.running) if one.owner == owner]:
            self.preempt(sequence)

    def catch_up(self, sequence: Sequence) -> None:
        """Extend a sequence's lease over as much of its prompt as the cache has."""
        if sequence.is_decoding or sequence.computed >= len(sequence.request.prompt):
            return
        if self.states:
            self.states.catch_up(sequence)
        else:
            self.cache.share(sequence.lease, sequence.tokens[:-1])

    def leases(self) -> list[Lease]:
        """Bring the running sequences' leases up to date, and list them."""
        for sequence in self.running:
            self.batch.pull_lease(sequence)
        return [sequence.lease for sequence in self.running]

    def fill(self, places: int) -> None:
        """Preempt until each running sequence can have a slot, and then admit all that fit."""
        while self.cache.available < len(self.running) and self.cache.available < self._count_settled():
            self.preempt(self._giving_way()[0])
        if self.waiting and self._has_room_for_all(places):
            for sequence in [one for one in self.waiting if one.owner not in self.waiting.paused]:
                self._admit(sequence)
        else:
            self._admit_fairly(places)

    def _count_settled(self) -> int:
        """Count the running sequences that wait for no step."""
        records = self.batch.seats.records
        return int(np.count_nonzero((records["serial"] > 0) & (records["awaited"] == 0)))

    def _has_room_for_all(self, places: int) -> bool:
        """Tell whether all who wait would fit even if nothing of theirs were cached, so that their order is moot."""
        if len(self.running) + len(self.waiting) > places:
            return False
        records = self.batch.seats.records
        promised = np.maximum(records["length"] - records["computed"], 1)[records["serial"] > 0].sum()
        return bool(promised + sum(len(one.tokens) for one in self.waiting) <= self.cache.available)

    def _admit_fairly(self, places: int) -> None:
        self._are_leases_current = False
        matches: dict[Sequence, int] = {}
        passed: set[str] = set()
        while callers := [caller for caller in self.waiting.callers() if caller not in passed]:
            caller = min(callers, key=self._by_caller.__getitem__)
            candidates = self.waiting.heads(caller, self._by_owner, PATIENCE)
            if not candidates or (len(self.running) >= places and not self._giving_way(candidates[0].owner)):
                passed.add(caller)
                continue
            for sequence in self._preferred(candidates, matches):
                if self._make_room(sequence, places):
                    for earlier in candidates[: candidates.index(sequence)]:
                        earlier.overtaken += 1
                    self._admit(sequence)
                    break
                if self._is_kept_out(sequence, places):
                    return
            else:
                passed.add(caller)

    def _preferred(self, candidates: list[Sequence], cached: dict[Sequence, int]) -> list[Sequence]:
        """Return the candidate to admit, and then the smallest, in case that one does not fit.

        The first is the one with the longest cached prefix, or whose grammar is in the batch, unless one is overdue.
        `cached` keeps the lengths of those prefixes from one call to the next.
        """
        if len(candidates) == 1:
            return candidates
        cached |= {one: self.cache.match(one.lease.salt, one.tokens) for one in candidates if one not in cached}
        grammars = {one.reply.grammar for one in self.running}
        closest = max(candidates, key=lambda one: (cached[one], one.reply.grammar in grammars))
        first = candidates[0] if candidates[0].overtaken >= PATIENCE else closest
        return list(dict.fromkeys([first, min(candidates, key=lambda one: len(one.tokens) - cached[one])]))

    def _make_room(self, sequence: Sequence, places: int) -> bool:
        """Preempt as few as it takes for a sequence to fit, or none if it cannot."""
        self.catch_up(sequence)
        if self._fits(sequence, self.running, places):
            return True
        victims = dict.fromkeys(self._giving_way(sequence.owner))
        if not (victims and self._fits(sequence, [one for one in self.running if one not in victims], places)):
            if self.states:
                self.states.release(sequence.lease)
            self.cache.release(sequence.lease)
            return False
        for victim in victims:
            self.preempt(victim)
            if self._fits(sequence, self.running, places):
                break
        return True

    def _is_kept_out(self, sequence: Sequence, places: int) -> bool:
        """Tell whether an overdue request lacks room only because of later arrivals, which then wait too."""
        if sequence.overtaken < PATIENCE or self._by_owner[sequence.owner]:
            return False
        return self._fits(sequence, [one for one in self.running if one.arrival < sequence.arrival], places)

    def _fits(self, sequence: Sequence, others: list[Sequence], places: int) -> bool:
        """Tell whether there is a place and slots beside `others`, each left what it has yet to compute.

        A far longer prompt is left one slot: it will not need the rest until this sequence has had its turn.
        """
        if len(others) >= places:
            return False
        longest = 2 * sequence.pending
        if others is self.running and sequence.pending + len(others) * longest <= self.cache.available:
            return True
        if not self._are_leases_current:
            self.leases()
            self._are_leases_current = True
        if others is self.running:
            available = self.cache.available
        else:
            available = self.cache.capacity - self.cache.held_by([sequence.lease, *(one.lease for one in others)])
        promised = sum(pending if 0 < (pending := one.pending) <= longest else 1 for one in others)
        return sequence.pending + promised <= available

    def _giving_way(self, claimant: Owner | None = None) -> list[Sequence]:
        """List the sequences to preempt for `claimant`, or all of them, furthest beyond their share first."""
        if claimant and not self._may_claim(claimant):
            return []
        in_request, in_key, owners, callers = {}, {}, Counter[Owner](), Counter[str]()
        for one in self.running:
            in_request[one] = owners[one.owner]
            owners[one.owner] += 1
        for one in sorted(self.running, key=in_request.__getitem__):
            in_key[one] = callers[one.owner.caller]
            callers[one.owner.caller] += 1

        def is_beyond(one: Sequence) -> bool:
            if claimant is None:
                return True
            if one.owner.caller == claimant.caller:
                return in_request[one] > owners[claimant]
            return in_key[one] > callers[claimant.caller]

        return sorted(filter(is_beyond, self.running), key=in_key.__getitem__)[::-1]

    def _may_claim(self, claimant: Owner) -> bool:
        """Tell whether any API request or key holds at least two places more than the claimant's."""
        shares = (self._by_owner, self._by_owner[claimant]), (self._by_caller, self._by_caller[claimant.caller])
        return any(max(places.values(), default=0) > own + 1 for places, own in shares)

    def _admit(self, sequence: Sequence) -> None:
        self.waiting.take(sequence)
        self.running.append(sequence)
        self.prefilling.append(sequence)
        self.batch.seat(sequence)
        self._count(sequence.owner, 1)

    def _count(self, owner: Owner, change: int) -> None:
        self._by_caller[owner.caller] += change
        self._by_owner[owner] += change
        if not self._by_owner[owner]:
            del self._by_owner[owner]
