"""Runs the batch, one step at a time. A fault in a request's grammar or sampling fails that request alone.

A step has five phases. New requests are *opened*; the scheduler *schedules* their tokens; the executor *launches* the
forward pass; each row that needs a token is *sampled* under its mask; and the step is *settled*, which appends each
sequence's tokens. Masks are built between the launch and the sampling, while a device computes. Each phase is a kernel
over the arrays of `seats.py`, so Python sees a sequence only at its start, its end, and where it does something
new.

With overlap, a step is settled only after the next has been launched, so the device never waits for the host:

    without   schedule 1, launch 1, sample 1, settle 1, schedule 2, launch 2, sample 2, settle 2
    with      schedule 1, launch 1, sample 1, schedule 2, launch 2, settle 1, sample 2, schedule 3, launch 3, settle 2

Step 2 is then scheduled before its input tokens are known. `step/packing.py` shows how that works.
"""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from cachetools import LRUCache

from decode_service.config import Capacity
from decode_service.engine.cache.radix import Lease
from decode_service.engine.cache.states import LONGEST_DRAFT
from decode_service.engine.executor import Executor, ForwardPass
from decode_service.engine.messages import (
    MODES,
    EngineRequest,
    KeyedSnapshot,
    PackedOutputs,
    RequestFailure,
    RequestOutput,
    StepOutput,
)
from decode_service.engine.persistent_batch import PersistentBatch
from decode_service.engine.sampling import SamplingBatch
from decode_service.engine.scheduling.overlap import OverlapPolicy
from decode_service.engine.scheduling.scheduler import Scheduler
from decode_service.engine.scheduling.throttle import GrammarThrottle, own_time
from decode_service.engine.sequence import Sequence
from decode_service.engine.speculation.drafter import MOST_DRAFTED, Drafter
from decode_service.engine.speculation.guesses import empty_sources
from decode_service.engine.step.packing import Step, pack
from decode_service.engine.step.preparing import SamplingPreparer
from decode_service.engine.step.settling import Settler
from decode_service.engine.structured.grammar import Encode, EngineGrammar
from decode_service.engine.structured.redirects import Redirects
from decode_service.engine.structured.reply import ReplyState
from decode_service.engine.structured.transitions import TransitionTable
from guiderail_shared.closing.closer import PostponedError
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.matcher.cache import GrammarCache
from guiderail_shared.tokens.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


class _StepInFlight(NamedTuple):
    step: Step
    launched: ForwardPass
    sampling: SamplingBatch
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
        max_loras: int = 0,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._executor, self._vocabulary, self._capacity, self._encode = executor, vocabulary, capacity, encode
        self._shares_prefixes = shares_prefixes
        self._may_overlap, self._overlap = bool(overlap), overlap or OverlapPolicy()
        self._counts, self._throttle = Counter[str](), GrammarThrottle(clock or own_time())
        self._transitions = TransitionTable(executor.masks, serves_drafts=bool(free_rows))
        self._batch = PersistentBatch(capacity, len(vocabulary), self._transitions)
        self.scheduler = Scheduler(capacity, self._batch, max_loras)
        sources = empty_sources(vocabulary, capacity)
        longest = LONGEST_DRAFT if capacity.saved_states else MOST_DRAFTED
        self._drafter = Drafter(self._batch, sources, free_rows, longest, self._throttle, self._counts)
        self._preparer = SamplingPreparer(self._batch, self._throttle, self._counts)
        self._settler = Settler(self._batch, self._drafter, self._isolating, self._counts)
        self._grammars: LRUCache[str, EngineGrammar] = LRUCache(
            capacity.grammar_cache_bytes // 4, lambda one: one.snapshot.size
        )
        self._live_grammars = WeakValueDictionary[str, EngineGrammar]()  # With those that only sequences still hold.
        self._cache, self._redirects = GrammarCache.of(vocabulary), Redirects(vocabulary)
        self._cache.limit, self._generation = 3 * capacity.grammar_cache_bytes // 8, self._cache.generation
        self._arrivals: dict[int, EngineRequest] = {}
        self._sequences: dict[int, Sequence] = {}
        self._events: list[RequestOutput | RequestFailure] = []
        self._outputs: list[PackedOutputs] = []
        self._numbers = itertools.count(1)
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

    def remove_share(self, index: int, count: int) -> None:
        """End the requests whose id leaves `index` when divided by `count`: those of an API process that has ended."""
        for request_id in [one for one in (*self._arrivals, *self._sequences) if one % count == index]:
            self.remove(request_id)

    def step(self) -> StepOutput:
        """Run one step. With overlap, the tokens that it reports are those of the step before."""
        scheduler, preemptions = self.scheduler, self.scheduler.preemptions
        throttled = self._throttle.begin_step(lambda: {*self._arrivals, *(one.request.id for one in scheduler.running)})
        for request in [request for request in self._arrivals.values() if request.id not in throttled]:
            with self._isolating(request):
                self._open(request)
        slots = scheduler.schedule(self._drafter.propose, throttled)
        step = pack(self._batch.seats, self._batch.prefix_order, slots, next(self._numbers))
        try:
            self._run(step)
        except MemoryError:
            self._recover(step)
        scheduler.free_void_slots()
        outputs, events, self._outputs, self._events = self._outputs, self._events, [], []
        counts = dict(self._counts, preemptions=scheduler.preemptions - preemptions)
        self._counts.clear()
        usage = 1 - scheduler.cache.available / scheduler.cache.capacity
        queues = len(scheduler.running), len(scheduler.waiting) + len(self._arrivals)
        grammar_bytes = int(self._grammars.currsize) + self._cache.size + self._transitions.size
        return StepOutput(outputs, events, counts, *queues, usage, grammar_bytes)

    def _open(self, request: EngineRequest) -> None:
        """Make a request a sequence, and take the tokens that its grammar forces at the start."""
        if not 0 < len(request.prompt) <= self._capacity.max_model_len - request.sampling.max_tokens:
            raise ValueError("the prompt is empty, or leaves no room for max_tokens")  # Kernels check no bounds.
        reply = ReplyState(request, self._grammar(request.snapshot) if request.snapshot else None)
        sequence = Sequence(request, reply, Lease(request.cache_salt if self._shares_prefixes else f"\0{request.id}"))
        sequence.open()
        del self._arrivals[request.id]
        if sequence.is_finished:
            self._events.append(sequence.report())
        else:
            self._sequences[request.id] = sequence
            self.scheduler.add(sequence)

    def _run(self, step: Step | None) -> None:
        """Launch a step, and settle whichever step's turn it is."""
        earlier, self._in_flight = self._in_flight, None
        launched, time = self._launch(step) if step else None, self._overlap.now()
        if earlier:
            self._counts["overlapped_steps"] += bool(launched)
            self._settle(earlier)
        self._bound_transitions()
        if step and launched:
            launched.sample(sampling := self._preparer.prepare(step))
            in_flight = _StepInFlight(step, launched, sampling, time)
            if self._may_overlap and self._overlap.pays:
                self._in_flight = in_flight
            else:
                self._settle(in_flight)

    def _launch(self, step: Step) -> ForwardPass:
        for mode, rows in zip(MODES, step.rows_by_mode.tolist(), strict=True):
            self._counts[f"{mode}_rows"] += rows
        self._counts["steps"] += 1
        return self._executor.launch(self.scheduler.mark(step.batch))

    def _settle(self, in_flight: _StepInFlight) -> None:
        with self._overlap.waiting(in_flight.time):
            samples = in_flight.launched.wait()
        outputs, finished, settled, predicted = self._settler.settle(in_flight.step, in_flight.sampling, samples)
        self._outputs.append(outputs)
        self._overlap.count(predicted, settled)
        for sequence in finished:
            self.remove(sequence.request.id)

    def _bound_transitions(self) -> None:
        """Empty the transition table when it is large, or holds states that the grammar cache has let go."""
        if (
            self._transitions.size > self._capacity.grammar_cache_bytes // 8
            or self._generation != self._cache.generation
        ):
            self._batch.clear_transitions()
            self._generation = self._cache.generation

    def _recover(self, step: Step | None) -> None:
        """Go on with smaller steps after running out of memory. A request for which one row is too much fails."""
        rows = len(step.batch.tokens) if step else 0
        _log.warning("a step of %d tokens ran out of memory", rows)
        self._counts["memory_errors"] += 1
        if step and rows == 1:
            alone = self._batch.sequences.get(int(step.batch.starts[0]) // self._capacity.page_table_shape[1])
            if alone:
                reason = "the device ran out of memory, even with this request alone"
                self._events.append(RequestFailure(alone.request.id, reason))
                self.remove(alone.request.id)
        self.scheduler.reset_after_oom(rows // 2)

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
        grammar = self._grammars.get(snapshot.key) or self._live_grammars.get(snapshot.key)
        if grammar is None:
            shared = self._vocabulary, self._encode, self._executor.masks, self._redirects, self._counts
            grammar = self._live_grammars[snapshot.key] = EngineGrammar(Snapshot.from_bytes(snapshot.data), *shared)
            self._transitions.size += grammar.snapshot.size  # Its nodes may keep it alive when the cache has not.
            with suppress(ValueError):  # It is larger than the whole cache.
                self._grammars[snapshot.key] = grammar
        return grammar
