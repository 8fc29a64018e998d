"""One API request on its way through the engine, whatever route it came by."""

import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import NamedTuple

from decode_service.engine.messages import Mode, ReplyPart, RequestFailure, RequestOutput
from decode_service.frontend.errors import EngineDeadError, GenerationError
from decode_service.frontend.output.choice import ChoiceBuilder, ChoiceDelta
from decode_service.frontend.served_model import ServedModel


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int
    reasoning: int


class Generation:
    """`on_load` hears how many of its choices the engine is working on."""

    def __init__(
        self, backend: ServedModel, choices: Sequence[ChoiceBuilder], arrived: float, on_load: Callable[[int], None]
    ) -> None:
        self.choices = choices
        self._backend = backend
        self._arrived, self._on_load = arrived, on_load
        self._last_heard: dict[int, float] = {}

    async def deltas(self) -> AsyncGenerator[ChoiceDelta]:
        """Closing the generator aborts what is left."""
        engine, metrics = self._backend.engine, self._backend.metrics
        unfinished = {choice.request.id: choice for choice in self.choices}
        with engine.running([choice.request for choice in self.choices], self._on_load) as events:
            while unfinished:
                event = await events.get()
                if isinstance(event, RequestFailure):
                    raise (GenerationError if engine.is_alive else EngineDeadError)(event.message)
                if choice := unfinished.get(event.id):
                    self._count(event, choice.request.mode)
                    delta = await choice.advance(event)
                    if delta.finish:
                        engine.abort(unfinished.pop(event.id).request.id)
                        metrics.requests.labels(choice.request.mode, delta.finish).inc()
                        metrics.closed.inc(delta.details["closed_early"])
                    yield delta
        usage = self.usage()
        metrics.prompt_tokens.inc(usage.prompt)
        metrics.cached_tokens.inc(usage.cached)
        metrics.count_latency(self.choices[0].request.mode, time.monotonic() - self._arrived)

    async def wholes(self) -> list[ChoiceDelta]:
        wholes = [ChoiceDelta(index) for index in range(len(self.choices))]
        async with aclosing(self.deltas()) as deltas:
            async for delta in deltas:
                wholes[delta.index].extend(delta)
        return wholes

    def usage(self) -> Usage:
        firsts = [choice for choice in self.choices if choice.request.choice == 0]
        return Usage(
            sum(len(choice.request.prompt) for choice in firsts),
            sum(choice.cached_tokens for choice in firsts),
            sum(choice.generated for choice in self.choices),
            sum(choice.reasoning_tokens for choice in self.choices),
        )

    def _count(self, progress: RequestOutput, mode: Mode) -> None:
        metrics, now = self._backend.metrics, time.monotonic()
        if progress.id not in self._last_heard:
            metrics.first_token.labels(mode).observe(now - self._arrived)
        elif progress.tokens:
            metrics.between_tokens.labels(mode).observe((now - self._last_heard[progress.id]) / len(progress.tokens))
        self._last_heard[progress.id] = now
        for origin, count in Counter(
            token.origin for token in progress.tokens if token.part != ReplyPart.PROMPT
        ).items():
            metrics.generated_tokens.labels(origin).inc(count)
