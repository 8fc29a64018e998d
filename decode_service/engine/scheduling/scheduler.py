"""Decides which tokens go into the next step. It counts slots and rows, and knows no tensors.

A sequence that needs no more than an even share of the rows, as one that is decoding does, always gets them. Drafts may
take half of what is left. The rest goes to long prompts, in equal parts for each key. Within a key the shortest request
goes first, but the oldest is sure of half.

A slot may be given out again while a step that uses it is in flight, because steps take effect in order.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator

from decode_service.config import Capacity
from decode_service.engine.cache.radix import RadixCache
from decode_service.engine.messages import Owner
from decode_service.engine.scheduling.admission import Admission
from decode_service.engine.scheduling.scheduled_sequence import ScheduledSequence
from decode_service.engine.sequence import Sequence
from decode_service.engine.speculation.drafter import Draft, DraftPosition

_CALM_STEPS = 1_000  # After running out of memory, steps stay small for at least so long.

Propose = Callable[[Sequence, int], Draft]


class Scheduler(Admission):
    """Shares each step's budget of rows among decoding, drafts and chunked prefill."""

    def __init__(self, capacity: Capacity) -> None:
        super().__init__(RadixCache(capacity.slots))
        self._capacity = capacity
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
        self.cache = RadixCache(self._capacity.slots)
        self._rows, self._calm_steps = rows or self._capacity.max_num_batched_tokens, 0

    def schedule(self, propose: Propose, throttled: Collection[int] = ()) -> list[ScheduledSequence]:
        """Choose the next step's rows. The step must then be run, since others may count on the slots it fills."""
        self._calm_steps += 1
        self.fill(self._places)
        active = [one for one in self.running if one.request.id not in throttled]
        short: dict[Sequence, int] = {}
        long: dict[str, list[Sequence]] = defaultdict(list)
        for one in active:
            if not (is_ahead := one in self._unsettled):
                self.catch_up(one)
            if (need := 1 if is_ahead else one.pending) <= self._rows // len(active):
                short[one] = need
            else:
                long[one.owner.caller].append(one)
        step, spare = [], self._rows - sum(short.values())
        for_drafts = spare - min(sum(map(_pending, long.values())), spare - spare // 2)
        for one, need in short.items():
            if scheduled := self._schedule_one(one, need + for_drafts, propose):
                step.append(scheduled)
                for_drafts -= scheduled.length - need
        for served, prompts in enumerate(sorted(long.values(), key=_pending)):
            rows = self._rows - sum(scheduled.length for scheduled in step)
            step += self._schedule_prompts(prompts, -(-rows // (len(long) - served)), propose)
        return step

    def awaits(self, scheduled: ScheduledSequence) -> bool:
        """Tell whether a scheduled part's samples can still serve its sequence."""
        return self._unsettled.get(scheduled.sequence) is scheduled

    def settle(self, sequence: Sequence, right: int, ahead: ScheduledSequence | None) -> None:
        """Keep only the first `right` slots, which hold the sequence's own tokens, and those of a part ahead."""
        if ahead:
            self._unsettled[sequence] = ahead
            self.cache.truncate(sequence.lease, ahead.base + len(ahead.draft.tokens))
        else:
            del self._unsettled[sequence]
            self.cache.truncate(sequence.lease, min(right, len(sequence.tokens) - 1))

    def _schedule_prompts(self, prompts: list[Sequence], rows: int, propose: Propose) -> Iterator[ScheduledSequence]:
        """Share rows among one key's long prompts, which come oldest first."""
        sizes, oldest = Counter[Owner](), prompts[0]
        for one in prompts:
            sizes[one.owner] += one.pending
        kept = min(sum(size for size in sizes.values() if size < sizes[oldest.owner]), rows // 2)
        for one in (oldest, *sorted(prompts[1:], key=lambda one: sizes[one.owner])):
            if rows and (scheduled := self._schedule_one(one, rows - kept, propose)):
                rows -= scheduled.length
                yield scheduled
            kept = 0

    def _schedule_one(self, sequence: Sequence, rows: int, propose: Propose) -> ScheduledSequence | None:
        """Give a sequence up to `rows` rows. None if it can use none."""
        if earlier := self._unsettled.get(sequence):
            earlier.ahead = self._schedule_ahead(earlier, rows, propose)
            return earlier.ahead
        self.catch_up(sequence)
        start, prompt = sequence.computed, len(sequence.request.prompt)
        if not (count := min(sequence.pending, rows, self.cache.available)):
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
        scheduled = ScheduledSequence(sequence, sequence.tokens[start : start + count], draft, start + count)
        if samples:
            self._unsettled[sequence] = scheduled
        return scheduled

    def _schedule_ahead(self, earlier: ScheduledSequence, rows: int, propose: Propose) -> ScheduledSequence | None:
        """Go on from the token that `earlier` samples last. It may prove useless, so it preempts nothing."""
        sequence, last = earlier.sequence, len(earlier.draft.tokens)
        base, most = sequence.computed + 1, len(sequence.request.prompt) + sequence.request.sampling.max_tokens
        if (
            last not in earlier.sampling_rows
            or sequence.reply.finish
            or base >= most
            or self.cache.available <= len(self.running)
        ):
            return None
        guess, draft = [], Draft([], {0: DraftPosition()})
        if sequence.computed == len(sequence.tokens) and not sequence.reply.due:
            proposal = propose(sequence, self._neighbours)
            earlier.draft.positions[last] = proposal.positions[0]  # For its guesses to be scored.
            guess, draft = proposal.tokens[:1], proposal.after_first().cut(self._spare(rows, 1))
        self.cache.grow(sequence.lease, 1 + len(draft.tokens))
        return ScheduledSequence(sequence, guess or [-1], draft, base, earlier.logit_rows[last])

    @property
    def _places(self) -> int:
        return min(self._capacity.max_num_seqs, self._rows)

    @property
    def _neighbours(self) -> int:
        """How many sequences are likely to share the next steps."""
        return min(len(self.running) + len(self.waiting), self._places)

    def _spare(self, rows: int, count: int) -> int:
        """Count the rows left for a draft, after `count` of the sequence's own. Each running request keeps a slot."""
        return max(min(rows, self.cache.available - len(self.running)) - count, 0)


def _pending(sequences: list[Sequence]) -> int:
    return sum(one.pending for one in sequences)
