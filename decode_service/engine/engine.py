"""One step: open, schedule, run, settle. A fault in one request's grammar or sampling fails that request alone."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from cachetools import LRUCache

from decode_service.engine.drafts import Draft, Drafter, Place
from decode_service.engine.grammar import Encode, Grammar
from decode_service.engine.mask_pool import MaskPool
from decode_service.engine.messages import Capacity, Failure, Plan, Progress, Report, Request
from decode_service.engine.pacing import Pacer
from decode_service.engine.radix import Lease, common_length
from decode_service.engine.reply import Reply
from decode_service.engine.scheduler import Scheduler, Work
from decode_service.engine.sequence import Sequence
from decode_service.model.batch import Batch, Span
from shared.cache import Cache
from shared.closing import PostponedError
from shared.jit import Floats
from shared.snapshot import Snapshot
from shared.vocabulary import Vocabulary

_log = logging.getLogger(__name__)


class Engine:
    """Jump-forward needs `encode`, and drafts need `free_rows`, as `Drafter` defines them."""

    def __init__(
        self,
        model: Callable[[Batch], Floats],
        vocabulary: Vocabulary,
        capacity: Capacity,
        *,
        encode: Encode | None = None,
        free_rows: float = 0,
        shares_prefixes: bool = True,
        clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self.scheduler = Scheduler(capacity)
        self._model, self._vocabulary, self._encode, self._shares_prefixes = model, vocabulary, encode, shares_prefixes
        self._counts = Counter[str]()
        self._drafter, self._pacer = Drafter(vocabulary, free_rows, self._counts), Pacer(clock)
        self._masks = MaskPool(len(vocabulary))
        self._grammars: LRUCache[str, Grammar] = LRUCache(capacity.grammar_bytes // 4, lambda one: one.snapshot.size)
        self._cache = Cache.of(vocabulary)
        self._cache.limit = capacity.grammar_bytes // 2
        self._arrivals: dict[int, Request] = {}
        self._sequences: dict[int, Sequence] = {}
        self._events: list[Progress | Failure] = []

    @property
    def is_idle(self) -> bool:
        return not self._sequences and not self._arrivals

    def add(self, request: Request) -> None:
        self._arrivals[request.id] = request

    def remove(self, request_id: int) -> None:
        """End a request, unless it has ended already."""
        self._arrivals.pop(request_id, None)
        if sequence := self._sequences.pop(request_id, None):
            self.scheduler.remove(sequence)

    def step(self) -> Report:
        scheduler, preemptions = self.scheduler, self.scheduler.preemptions
        resting = self._pacer.begin_step({*self._arrivals, *(sequence.request.id for sequence in scheduler.running)})
        for request in [request for request in self._arrivals.values() if request.id not in resting]:
            with self._apart(request):
                self._open(request)
        # In this order, rows that read the same prefix are adjacent, and attention reads it once for all of them.
        step = sorted(scheduler.schedule(self._propose, resting), key=lambda work: work.sequence.lease.slots.tobytes())
        if step:
            self._run(step)
        events, self._events = self._events, []
        counts = dict(self._counts, preemptions=scheduler.preemptions - preemptions)
        self._counts.clear()
        usage = 1 - scheduler.cache.available / scheduler.cache.capacity
        queues = len(scheduler.running), len(scheduler.waiting) + len(self._arrivals)
        return Report(events, counts, *queues, usage, int(self._grammars.currsize) + self._cache.size)

    def _open(self, request: Request) -> None:
        reply = Reply(request, self._grammar(request.plan) if request.plan else None)
        sequence = Sequence(request, reply, Lease(request.cache_salt if self._shares_prefixes else f"\0{request.id}"))
        sequence.open()
        del self._arrivals[request.id]
        if sequence.is_finished:
            self._events.append(sequence.report())
        else:
            self._sequences[request.id] = sequence
            self.scheduler.add(sequence)

    def _propose(self, sequence: Sequence, neighbours: int) -> Draft:
        # A real fault will show again, and be reported, when the sample reaches it.
        with self._pacer.timing(sequence.request.id), suppress(Exception):
            return self._drafter.propose(sequence, neighbours)
        return Draft([], {0: Place()})

    def _run(self, step: list[Work]) -> None:
        spans = [_span(work) for work in step]
        rows = iter(self._model(Batch.pack(spans)))
        self._counts["steps"] += 1
        for (sequence, _, draft), span in zip(step, spans, strict=True):
            self._counts[f"{sequence.request.mode}_rows"] += len(span.tokens)
            if logits := {place: next(rows) for place in draft.places}:
                with self._apart(sequence.request):
                    self._settle(sequence, draft, logits)
                if sequence.request.id in self._sequences and (sequence.news or sequence.is_finished):
                    self._events.append(sequence.report())
                if sequence.is_finished:
                    self.remove(sequence.request.id)

    def _settle(self, sequence: Sequence, draft: Draft, logits: dict[int, Floats]) -> None:
        """Go from place to place, for as long as the draft has foreseen every token."""
        base, place = len(sequence.tokens), 0
        try:
            while place in logits and len(sequence.tokens) == base + place and not sequence.is_finished:
                sequence.advance(logits[place], draft.tokens[place] if place < len(draft.tokens) else None)
                if new := sequence.tokens[base + place :]:
                    self._drafter.odds.learn(draft.places[place].guesses, new[0])
                place += common_length(new, draft.tokens[place:])
        finally:
            self.scheduler.settle(sequence, base + place)

    @contextmanager
    def _apart(self, request: Request) -> Iterator[None]:
        """Work on one request. If it is slow or fails, that request alone bears it."""
        with self._pacer.timing(request.id):
            try:
                yield
            except PostponedError:
                self._pacer.defer(request.id)
            except Exception as error:
                _log.warning("a request failed: %r", error)
                self._events.append(Failure(request.id, str(error)))
                self.remove(request.id)

    def _grammar(self, plan: Plan) -> Grammar:
        grammar = self._grammars.get(plan.key)
        if grammar is None:
            # One that the cache had no room for lives on in the sequences that use it.
            live = (one.reply.grammar for one in self._sequences.values() if one.request.plan == plan)
            grammar = next(live, None) or Grammar(
                Snapshot.from_bytes(plan.snapshot), self._vocabulary, self._encode, self._masks, self._counts
            )
            with suppress(ValueError):  # It is larger than the whole cache.
                self._grammars[plan.key] = grammar
        return grammar


def _span(work: Work) -> Span:
    places = {len(work.tokens) - 1 + number: place for number, place in work.draft.places.items()}
    narrow = {row: place.allowed for row, place in places.items() if place.allowed is not None}
    return Span(work.tokens + work.draft.tokens, work.sequence.lease.slots, list(places), narrow)
