"""Runs the batch, one step at a time. A fault in a request's grammar or sampling fails that request alone.

A step has five phases. New requests are *opened*; the scheduler *schedules* their tokens; the executor *launches* the
forward pass; each row that needs a token is *sampled* under its mask; and each sequence is *settled*, which appends its
tokens and frees the slots of wrong guesses. Masks are built between the launch and the sampling, while a device
computes.

With overlap, a step is settled only after the next has been launched, so the device never waits for the host:

    without   schedule 1, launch 1, sample 1, settle 1, schedule 2, launch 2, sample 2, settle 2
    with      schedule 1, launch 1, sample 1, schedule 2, launch 2, settle 1, sample 2, schedule 3, launch 3, settle 2

Step 2 is then scheduled before its input tokens are known. `scheduled_sequence.py` shows how that works.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from cachetools import LRUCache

from decode_service.batch import ForwardBatch
from decode_service.config import Capacity
from decode_service.engine.cache.radix import Lease
from decode_service.engine.executor import Executor, ForwardPass
from decode_service.engine.messages import EngineRequest, KeyedSnapshot, RequestFailure, RequestOutput, StepOutput
from decode_service.engine.scheduling.overlap import OverlapPolicy
from decode_service.engine.scheduling.scheduled_sequence import ScheduledSequence
from decode_service.engine.scheduling.scheduler import Scheduler
from decode_service.engine.scheduling.throttle import GrammarThrottle, own_time
from decode_service.engine.sequence import Sequence
from decode_service.engine.speculation.drafter import Draft, Drafter
from decode_service.engine.structured.grammar import Encode, EngineGrammar
from decode_service.engine.structured.redirects import Redirects
from decode_service.engine.structured.reply import ReplyState
from guiderail_shared.closing.closer import PostponedError
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.matcher.cache import GrammarCache
from guiderail_shared.tokens.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


class _StepInFlight(NamedTuple):
    step: list[ScheduledSequence]
    launched: ForwardPass
    time: float


class Engine:
    """Batches requests continuously, and reports the tokens that each step adds to them.

    Jump-forward needs `encode`, and drafts need `free_rows`, as `Drafter` defines them.
    """

    def __init__(
        self,
        executor: Executor,
        vocabulary: Vocabulary,
        capacity: Capacity,
        *,
        encode: Encode | None = None,
        free_rows: float = 0,
        shares_prefixes: bool = True,
        overlap: OverlapPolicy | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.scheduler = Scheduler(capacity)
        self._executor, self._vocabulary, self._encode = executor, vocabulary, encode
        self._shares_prefixes, self._may_overlap, self._overlap = (
            shares_prefixes,
            bool(overlap),
            overlap or OverlapPolicy(),
        )
        self._counts = Counter[str]()
        self._drafter, self._throttle = (
            Drafter(vocabulary, free_rows, self._counts),
            GrammarThrottle(clock or own_time()),
        )
        self._grammars: LRUCache[str, EngineGrammar] = LRUCache(
            capacity.grammar_cache_bytes // 4, lambda one: one.snapshot.size
        )
        self._cache, self._redirects = GrammarCache.of(vocabulary), Redirects(vocabulary)
        self._cache.limit = capacity.grammar_cache_bytes // 2
        self._arrivals: dict[int, EngineRequest] = {}
        self._sequences: dict[int, Sequence] = {}
        self._events: list[RequestOutput | RequestFailure] = []
        self._in_flight: _StepInFlight | None = None

    @property
    def is_idle(self) -> bool:
        return not (self.scheduler.running or self._arrivals or self._in_flight or self.scheduler.waiting.is_ready)

    def add(self, request: EngineRequest) -> None:
        """Queue a request for the next step."""
        if self.is_idle:
            self._overlap.wake()
        self._arrivals[request.id] = request

    def remove(self, request_id: int) -> None:
        """End a request, unless it has ended already."""
        self._arrivals.pop(request_id, None)
        if sequence := self._sequences.pop(request_id, None):
            self.scheduler.remove(sequence)

    def step(self) -> StepOutput:
        """Run one step. With overlap, the tokens that it reports are those of the step before."""
        scheduler, preemptions = self.scheduler, self.scheduler.preemptions
        throttled = self._throttle.begin_step(
            {*self._arrivals, *(sequence.request.id for sequence in scheduler.running)}
        )
        for request in [request for request in self._arrivals.values() if request.id not in throttled]:
            with self._isolating(request):
                self._open(request)
        # In this order, rows that read the same prefix are adjacent, and attention reads it once for all of them.
        step = sorted(
            scheduler.schedule(self._propose, throttled), key=lambda scheduled: scheduled.sequence.lease.slots.tobytes()
        )
        try:
            self._run(step)
        except MemoryError:
            self._recover(step)
        events, self._events = self._events, []
        counts = dict(self._counts, preemptions=scheduler.preemptions - preemptions)
        self._counts.clear()
        usage = 1 - scheduler.cache.available / scheduler.cache.capacity
        queues = len(scheduler.running), len(scheduler.waiting) + len(self._arrivals)
        return StepOutput(events, counts, *queues, usage, int(self._grammars.currsize) + self._cache.size)

    def _open(self, request: EngineRequest) -> None:
        """Make a request a sequence, and take the tokens that its grammar forces at the start."""
        reply = ReplyState(request, self._grammar(request.snapshot) if request.snapshot else None)
        sequence = Sequence(request, reply, Lease(request.cache_salt if self._shares_prefixes else f"\0{request.id}"))
        sequence.open()
        del self._arrivals[request.id]
        if sequence.is_finished:
            self._events.append(sequence.report())
        else:
            self._sequences[request.id] = sequence
            self.scheduler.add(sequence)

    def _propose(self, sequence: Sequence, neighbours: int) -> Draft:
        with self._throttle.timing(sequence.request.id):
            return self._drafter.propose(sequence, neighbours)

    def _run(self, step: list[ScheduledSequence]) -> None:
        """Launch a step, and settle whichever step's turn it is."""
        earlier, self._in_flight = self._in_flight, None
        in_flight = self._launch(step) if step else None
        if earlier:
            self._counts["overlapped_steps"] += bool(in_flight)
            self._settle(earlier)
        if in_flight:
            self._sample(in_flight)
            if self._may_overlap and self._overlap.pays:
                self._in_flight = in_flight
            else:
                self._settle(in_flight)

    def _launch(self, step: list[ScheduledSequence]) -> _StepInFlight:
        spans, wanted = [], 0
        for scheduled in step:
            spans.append(span := scheduled.span(wanted))
            wanted += len(span.wanted)
            self._counts[f"{scheduled.sequence.request.mode}_rows"] += len(span.tokens)
        self._counts["steps"] += 1
        return _StepInFlight(step, self._executor.launch(ForwardBatch.pack(spans)), self._overlap.now())

    def _sample(self, in_flight: _StepInFlight) -> None:
        for scheduled in filter(self.scheduler.awaits, in_flight.step):
            with self._throttle.timing(scheduled.sequence.request.id):
                scheduled.prepare_sampling()
        in_flight.launched.sample(
            [scheduled.sampling_rows.get(offset) for scheduled in in_flight.step for offset in scheduled.logit_rows]
        )

    def _settle(self, in_flight: _StepInFlight) -> None:
        with self._overlap.waiting(in_flight.time):
            in_flight.launched.wait()
        for scheduled in filter(self.scheduler.awaits, in_flight.step):
            sequence = scheduled.sequence
            with self._isolating(sequence.request):
                try:
                    scheduled.settle(in_flight.launched, self._drafter)
                finally:
                    self.scheduler.settle(sequence, *scheduled.reconcile(in_flight.launched))
            if sequence.request.id in self._sequences and (sequence.unreported or sequence.is_finished):
                self._events.append(sequence.report())
            if sequence.is_finished:
                self.remove(sequence.request.id)
            else:
                self._overlap.count(scheduled.was_predicted)

    def _recover(self, step: list[ScheduledSequence]) -> None:
        """Go on with smaller steps after running out of memory. A request for which one row is too much fails."""
        rows = sum(scheduled.length for scheduled in step)
        _log.warning("a step of %d tokens ran out of memory", rows)
        self._counts["memory_errors"] += 1
        self.scheduler.reset_after_oom(rows // 2)
        if rows == 1:
            request = step[0].sequence.request
            self._events.append(
                RequestFailure(request.id, "the device ran out of memory, even with this request alone")
            )
            self.remove(request.id)

    @contextmanager
    def _isolating(self, request: EngineRequest) -> Iterator[None]:
        """Run a block for one request. If it is slow or fails, that request alone bears it."""
        with self._throttle.timing(request.id):
            try:
                yield
            except PostponedError:
                self._throttle.defer(request.id)
            except Exception as error:
                _log.warning("a request failed", exc_info=error)
                self._events.append(RequestFailure(request.id, str(error)))
                self.remove(request.id)

    def _grammar(self, snapshot: KeyedSnapshot) -> EngineGrammar:
        """Load a snapshot, or find it loaded."""
        grammar = self._grammars.get(snapshot.key)
        if grammar is None:
            # One that the cache had no room for lives on in the sequences that use it.
            live = (one.reply.grammar for one in self._sequences.values() if one.request.snapshot == snapshot)
            shared = self._vocabulary, self._encode, self._executor.masks, self._redirects, self._counts
            grammar = next(live, None) or EngineGrammar(Snapshot.from_bytes(snapshot.data), *shared)
            with suppress(ValueError):  # It is larger than the whole cache.
                self._grammars[snapshot.key] = grammar
        return grammar
