"""Runs the choices of one API request through the engine, whatever route it came by."""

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
    """The token counts of one API request. `cached` is part of `prompt`, and `reasoning` of `completion`."""

    prompt: int
    cached: int
    completion: int
    reasoning: int


class Generation:
    """Submits an API request's choices to the engine, and collects their output and metrics.

    `on_load` is called with how many of the choices the engine is working on.
    """

    def __init__(
        self, model: ServedModel, choices: Sequence[ChoiceBuilder], arrived: float, on_load: Callable[[int], None]
    ) -> None:
        self.choices = choices
        self._model = model
        self._arrived, self._on_load = arrived, on_load
        self._last_output_at: dict[int, float] = {}

    async def deltas(self) -> AsyncGenerator[ChoiceDelta]:
        """Submit the choices, and yield their output as it arrives. Closing the generator aborts what is left."""
        engine, metrics = self._model.engine, self._model.metrics
        unfinished = {choice.engine_request.id: choice for choice in self.choices}
        with engine.running([choice.engine_request for choice in self.choices], self._on_load) as events:
            while unfinished:
                event = await events.get()
                if isinstance(event, RequestFailure):
                    raise (GenerationError if engine.is_alive else EngineDeadError)(event.message)
                if choice := unfinished.get(event.id):
                    self._record_metrics(event, choice.engine_request.mode)
                    delta = await choice.advance(event)
                    if delta.finish_reason:
                        engine.abort(unfinished.pop(event.id).engine_request.id)
                        metrics.requests.labels(choice.engine_request.mode, delta.finish_reason).inc()
                        metrics.closed.inc(delta.details["closed_early"])
                    yield delta
        usage = self.usage()
        metrics.prompt_tokens.inc(usage.prompt)
        metrics.cached_tokens.inc(usage.cached)
        metrics.count_latency(self.choices[0].engine_request.mode, time.monotonic() - self._arrived)

    async def collect(self) -> list[ChoiceDelta]:
        """Run every choice to its end, and return each as one delta."""
        outputs = [ChoiceDelta(index) for index in range(len(self.choices))]
        async with aclosing(self.deltas()) as deltas:
            async for delta in deltas:
                outputs[delta.index].extend(delta)
        return outputs

    def usage(self) -> Usage:
        """Count the tokens so far. A prompt counts once, however many choices it has."""
        firsts = [choice for choice in self.choices if choice.engine_request.choice == 0]
        return Usage(
            prompt=sum(len(choice.engine_request.prompt) for choice in firsts),
            cached=sum(choice.cached_tokens for choice in firsts),
            completion=sum(choice.completion_tokens for choice in self.choices),
            reasoning=sum(choice.reasoning_tokens for choice in self.choices),
        )

    def _record_metrics(self, output: RequestOutput, mode: Mode) -> None:
        metrics, now = self._model.metrics, time.monotonic()
        if output.id not in self._last_output_at:
            metrics.first_token.labels(mode).observe(now - self._arrived)
        elif output.tokens:
            metrics.between_tokens.labels(mode).observe((now - self._last_output_at[output.id]) / len(output.tokens))
        self._last_output_at[output.id] = now
        origins = Counter(token.origin for token in output.tokens if token.part != ReplyPart.PROMPT)
        for origin, count in origins.items():
            metrics.generated_tokens.labels(origin).inc(count)
