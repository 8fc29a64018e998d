"""Runs the choices of one API request through the engine, whatever route it came by."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import NamedTuple

from decode_service.engine.messages import ReplyPart, RequestOutput
from decode_service.frontend.output.choice import ChoiceBuilder, ChoiceDelta
from decode_service.frontend.scoring.probing import weigh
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
        self._unfinished = {choice.engine_request.id: choice for choice in choices}
        self._last_output_at: dict[int, float] = {}

    async def deltas(self) -> AsyncGenerator[ChoiceDelta]:
        """Submit the choices, and yield their output as it arrives. Closing the generator aborts what is left.

        What arrives for a choice while the last delta is being dealt with is joined in one.
        """
        engine, tally, unfinished = self._model.engine, self._model.tally, self._unfinished
        requests, is_urgent = [one.engine_request for one in self.choices], any(one.is_urgent for one in self.choices)
        with engine.running(requests, self._on_load, self._count_output, is_urgent=is_urgent) as events:
            while unfinished:
                event = await events.get()
                if choice := unfinished.get(event.id):
                    delta = await choice.advance(event)
                    if delta.finish_reason:
                        engine.abort(unfinished.pop(event.id).engine_request.id)
                        if choice.scorer:
                            await self._score(choice, delta)
                        tally.finished[choice.engine_request.mode, delta.finish_reason] += 1
                        tally.closed += delta.details["closed_early"]
                        if (grammar := delta.details["grammar"]) and "subject" in grammar:
                            counts = tally.versions[grammar["subject"], grammar["version"]]
                            counts.count_choice(delta.finish_reason, delta.details, time.monotonic() - self._arrived)
                        if not unfinished:
                            self._count_request()
                    yield delta

    @property
    def is_finished(self) -> bool:
        """Whether the last delta has been yielded."""
        return not self._unfinished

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

    async def _score(self, choice: ChoiceBuilder, last: ChoiceDelta) -> None:
        """Add the confidence of a finished choice's fields to its last delta."""
        assert choice.scorer
        await weigh(self._model.engine, await asyncio.to_thread(choice.plan_scoring, self._model.tokenizer))
        last.details |= choice.scorer.report(last.details["closed_fields"], is_closed=last.details["closed_early"])

    def _count_output(self, output: RequestOutput) -> None:
        """Count one step's output for a choice, at the moment when it arrives."""
        tally, now, mode = self._model.tally, time.monotonic(), self._unfinished[output.id].engine_request.mode
        if (last := self._last_output_at.get(output.id)) is None:
            tally.first_token[mode].observe(now - self._arrived)
        elif output.tokens:
            tally.between_tokens[mode].observe((now - last) / len(output.tokens))
        self._last_output_at[output.id] = now
        generated, prompt = tally.generated_tokens, ReplyPart.PROMPT
        for token in output.tokens:
            if token.part != prompt:
                generated[token.origin] += 1

    def _count_request(self) -> None:
        usage, mode = self.usage(), self.choices[0].engine_request.mode
        self._model.tally.count_request(mode, usage.prompt, usage.cached, time.monotonic() - self._arrived)
