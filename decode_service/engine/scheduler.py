"""Decides which tokens go into the next step. It counts slots and rows, and knows no tensors.

Requests are served in order of arrival. When the pool runs out, the newest gives up its slots and waits. What it had
computed stays in the radix cache for as long as there is room, so it may lose little.
"""

from collections import deque
from typing import NamedTuple

from decode_service.engine.messages import Capacity
from decode_service.engine.radix import RadixCache
from decode_service.engine.sequence import Sequence


class Work(NamedTuple):
    """A sequence's rows in one step: its next pending tokens, then `draft`."""

    sequence: Sequence
    tokens: list[int]
    draft: list[int]
    samples: bool  # Whether the rows reach the sequence's last token.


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

    def schedule(self) -> list[Work]:
        """The step must then be run: other requests may already count on the slots that it fills."""
        step: list[Work] = []
        rows = self._capacity.rows
        while rows and (len(step) < len(self.running) or self._admit()):
            work = self._plan(self.running[len(step)], rows)
            if work is None:
                break
            step.append(work)
            rows -= len(work.tokens) + len(work.draft)
        return step

    def settle(self, sequence: Sequence) -> None:
        """After sampling, take back the slots of drafts that were wrong."""
        self.cache.truncate(sequence.lease, min(sequence.computed, len(sequence.tokens) - 1))

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._capacity.sequences:
            return False
        sequence = self.waiting[0]
        self._catch_up(sequence)
        # Leaving a slot for each running request keeps the next step from preempting this one at once.
        if sequence.pending + len(self.running) > self.cache.available:
            self.cache.release(sequence.lease)
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _plan(self, sequence: Sequence, rows: int) -> Work | None:
        """None if the sequence had to give way itself."""
        self._catch_up(sequence)
        start, count = sequence.computed, min(sequence.pending, rows)
        while self.cache.available < count:
            if self._preempt_newest() is sequence:
                return None
        samples = count == sequence.pending
        draft = sequence.draft[: min(rows, self.cache.available) - count] if samples else []
        self.cache.grow(sequence.lease, count + len(draft))
        if count > 1 or not samples:
            # Sharing before computing lets a later request in this same step skip these tokens.
            self.cache.share(sequence.lease, sequence.tokens[: start + count - samples])
        sequence.computed_in_all += count
        if samples and not sequence.generated:
            sequence.cached_tokens = max(len(sequence.tokens) - sequence.computed_in_all, 0)
        return Work(sequence, sequence.tokens[start : start + count], draft, samples)

    def _catch_up(self, sequence: Sequence) -> None:
        if sequence.pending > 1:
            self.cache.share(sequence.lease, sequence.tokens[:-1])

    def _preempt_newest(self) -> Sequence:
        newest = self.running[-1]
        self.remove(newest)
        self.waiting.appendleft(newest)
        self.preemptions += 1
        return newest
