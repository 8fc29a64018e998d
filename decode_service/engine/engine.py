"""One step: schedule, run, settle. A fault in one request's grammar or sampling fails that request alone."""

import logging
from collections.abc import Callable
from contextlib import suppress

from cachetools import LRUCache

from decode_service.engine.messages import Capacity, Failure, Finish, Plan, Progress, Report, Request, Token
from decode_service.engine.sampler import sample
from decode_service.engine.scheduler import Scheduler, Work
from decode_service.engine.sequence import Sequence
from decode_service.model.batch import Batch, Span
from shared.jit import Floats
from shared.matcher import Matcher
from shared.snapshot import Snapshot
from shared.vocabulary import Vocabulary

_SNAPSHOT_BYTES = 128 << 20
_log = logging.getLogger(__name__)


class Engine:
    def __init__(self, model: Callable[[Batch], Floats], vocabulary: Vocabulary, capacity: Capacity) -> None:
        self.scheduler = Scheduler(capacity)
        self._model = model
        self._vocabulary = vocabulary
        self._sequences: dict[int, Sequence] = {}
        self._snapshots: LRUCache[str, Snapshot] = LRUCache(_SNAPSHOT_BYTES, lambda snapshot: snapshot.size)
        self._events: list[Progress | Failure] = []

    @property
    def is_idle(self) -> bool:
        return not self._sequences

    def add(self, request: Request) -> None:
        try:
            matcher = Matcher(self._snapshot(request.plan), self._vocabulary) if request.plan else None
        except Exception as error:
            self._fail(request.id, error)
        else:
            self._sequences[request.id] = Sequence(request, matcher)
            self.scheduler.add(self._sequences[request.id])

    def remove(self, request_id: int) -> None:
        """End a request, unless it has ended already."""
        if sequence := self._sequences.pop(request_id, None):
            self.scheduler.remove(sequence)

    def step(self) -> Report:
        scheduler, preemptions = self.scheduler, self.scheduler.preemptions
        step = scheduler.schedule()
        spans = [_span(work) for work in step]
        if spans:
            logits, row = self._model(Batch.pack(spans)), 0
            for work, span in zip(step, spans, strict=True):
                if span.wanted:
                    self._settle(work, logits[row : row + len(span.wanted)])
                row += len(span.wanted)
        events, self._events = self._events, []
        return Report(
            events,
            computed_tokens=sum(len(span.tokens) for span in spans),
            preemptions=scheduler.preemptions - preemptions,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pool_usage=1 - scheduler.cache.available / scheduler.cache.capacity,
        )

    def _settle(self, work: Work, logits: Floats) -> None:
        """Sample row after row, for as long as the draft has guessed the samples."""
        sequence, request_id = work.sequence, work.sequence.request.id
        tokens: list[Token] = []
        try:
            for row, guess in zip(logits, [*work.draft, None], strict=True):
                tokens.append(sample(row, sequence))
                finish = _append(sequence, tokens[-1].id)
                if finish or tokens[-1].id != guess:
                    break
        except Exception as error:
            self.scheduler.settle(sequence)
            self._fail(request_id, error)
            return
        sequence.draft = []
        self.scheduler.settle(sequence)
        self._events.append(Progress(request_id, tokens, sequence.cached_tokens, finish))
        if finish:
            self.remove(request_id)

    def _fail(self, request_id: int, error: Exception) -> None:
        _log.warning("a request failed: %r", error)
        self._events.append(Failure(request_id, str(error)))
        self.remove(request_id)

    def _snapshot(self, plan: Plan) -> Snapshot:
        snapshot = self._snapshots.get(plan.key)
        if snapshot is None:
            snapshot = Snapshot.from_bytes(plan.snapshot)
            with suppress(ValueError):  # It is larger than the whole cache.
                self._snapshots[plan.key] = snapshot
        return snapshot


def _span(work: Work) -> Span:
    return Span(
        work.tokens + work.draft,
        work.sequence.lease.slots,
        range(len(work.tokens) - 1, len(work.tokens) + len(work.draft)) if work.samples else (),
    )


def _append(sequence: Sequence, token: int) -> Finish | None:
    sampling, matcher = sequence.request.sampling, sequence.matcher
    sequence.tokens.append(token)
    if matcher is not None:
        matcher.accept(token)
    # Where the grammar allows nothing more, a pass to sample the stop token would be wasted.
    if token in sampling.stop_tokens or (matcher is not None and matcher.is_finished):
        return "stop"
    return "length" if sequence.generated >= sampling.max_tokens else None
