"""Decides which tokens go into the next step. It counts slots and rows, and knows no tensors.

Waiting requests are admitted by affinity, and by age once they have been overtaken often. When the pool runs out, the
newest gives up its slots and waits. What it had computed stays in the radix cache for as long as there is room.

A slot may be given out again while a step that uses it is in flight, because steps take effect in order.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection
from itertools import islice

from decode_service.engine.drafts import Draft, Place
from decode_service.engine.messages import Capacity
from decode_service.engine.radix import Lease, RadixCache
from decode_service.engine.sequence import Sequence
from decode_service.engine.work import Work

PATIENCE = 32  # How many later arrivals may be admitted before a request.
_CALM_STEPS = 1_000  # After running out of memory, steps stay small for at least so long.

Propose = Callable[[Sequence, int], Draft]


class Scheduler:
    def __init__(self, capacity: Capacity) -> None:
        self.cache = RadixCache(capacity.slots)
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.preemptions = 0
        self._capacity = capacity
        self._rows, self._calm_steps = capacity.rows, 0
        self._unsettled: dict[Sequence, Work] = {}  # The work that is next to give a sequence a token.

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Its tokens stay in the cache."""
        self._unsettled.pop(sequence, None)
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self.cache.share(sequence.lease, sequence.tokens[: sequence.computed])
        self.cache.release(sequence.lease)
        # Waiting for a request to end ensures progress between two failures.
        if sequence.is_finished and self._calm_steps > _CALM_STEPS:
            self._rows, self._calm_steps = min(2 * self._rows, self._capacity.rows), 0

    def start_over(self, rows: int) -> None:
        """After a step that failed, no slot can be trusted. Later steps have at most `rows` rows, unless that is 0."""
        self.preemptions += len(self.running)
        for sequence in self.running:
            sequence.lease, sequence.overtaken = Lease(sequence.lease.salt), PATIENCE
        self.waiting.extendleft(reversed(self.running))
        self.cache, self.running, self._unsettled = RadixCache(self._capacity.slots), [], {}
        self._rows, self._calm_steps = rows or self._capacity.rows, 0

    def schedule(self, propose: Propose, resting: Collection[int] = ()) -> list[Work]:
        """The step must then be run: other requests may already count on the slots that it fills."""
        step: list[Work] = []
        rows, index = self._rows, 0
        self._calm_steps += 1
        while rows and (index < len(self.running) or self._admit()):
            sequence, index = self.running[index], index + 1
            if sequence.request.id in resting:
                continue
            if earlier := self._unsettled.get(sequence):
                work = earlier.ahead = self._plan_ahead(earlier, rows, propose)
            elif (work := self._plan(sequence, rows, propose)) is None:
                break
            if work:
                step.append(work)
                rows -= len(work.tokens) + len(work.draft.tokens)
        return step

    def awaits(self, work: Work) -> bool:
        """Whether the work's draws can still serve its sequence."""
        return self._unsettled.get(work.sequence) is work

    def settle(self, sequence: Sequence, right: int, ahead: Work | None) -> None:
        """The first `right` slots hold the sequence's own tokens. It keeps only those, and any of work ahead."""
        if ahead:
            self._unsettled[sequence] = ahead
            self.cache.truncate(sequence.lease, ahead.base + len(ahead.draft.tokens))
        else:
            del self._unsettled[sequence]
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
            draft = propose(sequence, self._neighbours).cut(self._spare(rows, count))
        self.cache.grow(sequence.lease, count + len(draft.tokens))
        if start < prompt:
            # Sharing before computing lets a later request in this same step skip these tokens.
            self.cache.share(sequence.lease, sequence.tokens[: start + count - samples])
        sequence.computed_in_all += count
        if samples and sequence.cached_tokens is None:
            sequence.cached_tokens = min(max(len(sequence.tokens) - sequence.computed_in_all, 0), prompt)
        work = Work(sequence, sequence.tokens[start : start + count], draft, start + count)
        if samples:
            self._unsettled[sequence] = work
        return work

    def _plan_ahead(self, earlier: Work, rows: int, propose: Propose) -> Work | None:
        """Go on from the token that `earlier` draws last. Nothing is preempted for work that may prove useless."""
        sequence, last = earlier.sequence, len(earlier.draft.tokens)
        base, most = sequence.computed + 1, len(sequence.request.prompt) + sequence.request.sampling.max_tokens
        if (
            last not in earlier.draws
            or sequence.reply.finish
            or base >= most
            or self.cache.available <= len(self.running)
        ):
            return None
        guess, draft = [], Draft([], {0: Place()})
        if sequence.computed == len(sequence.tokens) and not sequence.reply.due:
            proposal = propose(sequence, self._neighbours)
            earlier.draft.places[last] = proposal.places[0]  # For its guesses to be scored.
            guess, draft = proposal.tokens[:1], proposal.after_first().cut(self._spare(rows, 1))
        self.cache.grow(sequence.lease, 1 + len(draft.tokens))
        return Work(sequence, guess or [-1], draft, base, earlier.rows[last])

    @property
    def _neighbours(self) -> int:
        return min(len(self.running) + len(self.waiting), self._capacity.sequences)

    def _spare(self, rows: int, count: int) -> int:
        """Rows for a draft, after `count` of the sequence's own. Each running request is left one."""
        return max(min(rows, self.cache.available) - count - len(self.running), 0)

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
