"""Decides which tokens go into the next step. It counts slots and rows, and knows no tensors.

Waiting requests are admitted by affinity, and by age once they have been overtaken often. When the pool runs out, the
newest gives up its slots and waits. What it had computed stays in the radix cache for as long as there is room.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection
from itertools import islice
from typing import NamedTuple

from decode_service.engine.drafts import Draft
from decode_service.engine.messages import Capacity
from decode_service.engine.radix import RadixCache
from decode_service.engine.sequence import Sequence

PATIENCE = 32  # How many later arrivals may be admitted before a request.

Propose = Callable[[Sequence, int], Draft]


class Work(NamedTuple):
    """A sequence's rows in one step: its next pending tokens, then the draft's. A mere chunk's draft has no places."""

    sequence: Sequence
    tokens: list[int]
    draft: Draft


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.cache = RadixCache(capacity.slots)
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self._capacity = capacity

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Between steps only. Its tokens stay in the cache."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.cache.share(sequence.lease, sequence.tokens[: sequence.computed])
        self.cache.release(sequence.lease)

    def schedule(self, propose: Propose, resting: Collection[int] = ()) -> list[Work]:
        """The step must then be run: other requests may already count on the slots that it fills."""
        step: list[Work] = []
        rows, index = self._capacity.rows, 0
        while rows and (index < len(self.running) or self._admit()):
            sequence, index = self.running[index], index + 1
            if sequence.request.id not in resting:
                if (work := self._plan(sequence, rows, propose)) is None:
                    break
                step.append(work)
                rows -= len(work.tokens) + len(work.draft.tokens)
        return step

    def settle(self, sequence: Sequence, right: int) -> None:
        """Take back the slots of a draft's wrong part. The first `right` slots hold the sequence's own tokens."""
        self.cache.truncate(sequence.lease, min(right, len(sequence.tokens) - 1))

    def _admit(self) -> bool:
        if len(self.running) >= self._capacity.sequences or not (candidates := self._candidates()):
            return False
        sequence = candidates[0] if candidates[0].overtaken >= PATIENCE else self._closest(candidates)
        self._catch_up(sequence)
        # Leaving a slot for each running request keeps the next step from preempting this one at once.
        if sequence.pending + len(self.running) > self.cache.available:
            self.cache.release(sequence.lease)
            return False
        for earlier in candidates[: candidates.index(sequence)]:
            earlier.overtaken += 1
        self.waiting.remove(sequence)
        self.running.append(sequence)
        return True

    def _candidates(self) -> list[Sequence]:
        """The oldest that wait. The choices of one API request may fill only half of the batch."""
        sizes = Counter(sequence.request.group for sequence in self.running)
        full = {group for group, size in sizes.items() if group is not None and 2 * size >= self._capacity.sequences}
        return list(islice((one for one in self.waiting if one.request.group not in full), PATIENCE))

    def _closest(self, candidates: list[Sequence]) -> Sequence:
        """The oldest of those with the longest cached prefix, but first one whose grammar is in the batch."""
        grammars = {sequence.reply.grammar for sequence in self.running}
        return max(
            candidates, key=lambda one: (self.cache.match(one.lease.salt, one.tokens), one.reply.grammar in grammars)
        )

    def _plan(self, sequence: Sequence, rows: int, propose: Propose) -> Work | None:
        """None if the sequence had to give way itself."""
        self._catch_up(sequence)
        start, count, prompt = sequence.computed, min(sequence.pending, rows), len(sequence.request.prompt)
        while self.cache.available < count:
            if self._preempt_newest() is sequence:
                return None
        draft, samples = Draft([], {}), count == sequence.pending
        if samples:
            spare = min(rows, self.cache.available) - count - len(self.running)
            neighbours = min(len(self.running) + len(self.waiting), self._capacity.sequences)
            draft = propose(sequence, neighbours).cut(max(spare, 0))
        self.cache.grow(sequence.lease, count + len(draft.tokens))
        if start < prompt:
            # Sharing before computing lets a later request in this same step skip these tokens.
            self.cache.share(sequence.lease, sequence.tokens[: start + count - samples])
        sequence.computed_in_all += count
        if samples and sequence.cached_tokens is None:
            sequence.cached_tokens = min(max(len(sequence.tokens) - sequence.computed_in_all, 0), prompt)
        return Work(sequence, sequence.tokens[start : start + count], draft)

    def _catch_up(self, sequence: Sequence) -> None:
        if sequence.computed < len(sequence.request.prompt):
            self.cache.share(sequence.lease, sequence.tokens[:-1])

    def _preempt_newest(self) -> Sequence:
        newest = self.running[-1]
        self.remove(newest)
        newest.overtaken = PATIENCE
        self.waiting.appendleft(newest)
        self.preemptions += 1
        return newest
