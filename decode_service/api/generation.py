"""One API request on its way through the engine, whatever route it came by."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from typing import Any, NamedTuple

from decode_service.api.bodies import MAX_CHOICES, Body
from decode_service.api.choice import Choice, Delta
from decode_service.api.constraints import constraint_of
from decode_service.api.errors import ApiError
from decode_service.api.prompts import Prompts
from decode_service.engine.messages import Failure, Mode, Progress, Request, Sampling
from decode_service.execution.client import EngineClient
from decode_service.grammars.plans import Enforced, Plans
from decode_service.metrics import Metrics
from shared.vocabulary import Vocabulary


class Backend(NamedTuple):
    name: str
    vocabulary: Vocabulary
    prompts: Prompts
    plans: Plans
    engine: EngineClient
    metrics: Metrics


class Ask(NamedTuple):
    """What a route makes of its own fields."""

    prompts: list[list[int]]
    max_tokens: int | None
    top_logprobs: int | None


class Generation:
    """By the time that one exists, everything that could make the request a 4xx has been checked."""

    def __init__(self, backend: Backend, choices: Sequence[Choice], arrived: float) -> None:
        self._backend = backend
        self._arrived = arrived
        self._mode = choices[0].request.mode
        self._choices = {choice.request.id: choice for choice in choices}
        self._last_heard: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._choices)

    @classmethod
    async def prepare(cls, backend: Backend, body: Body, ask: Ask, arrived: float) -> "Generation":
        constraint = await asyncio.to_thread(constraint_of, body)
        if len(ask.prompts) * body.n > MAX_CHOICES:
            raise ApiError(f"a request may ask for at most {MAX_CHOICES} choices in all", "n")
        has_prose = constraint is None or body.tail is not None
        samplings = [_sampling(backend, body, ask, len(prompt), has_prose) for prompt in ask.prompts]
        grammar = await backend.plans.get(constraint) if constraint else None
        closes = grammar is not None and body.on_budget != "cut"
        if grammar and closes:
            _check_budget(grammar, min(sampling.max_tokens for sampling in samplings))
        mode: Mode = "plain" if not constraint else "relaxed" if body.tail or constraint.options.tail else "strict"
        ids, plan = backend.engine.ids, grammar.plan if grammar else None
        group = next(ids)
        requests = [
            Request(next(ids), prompt, sampling, plan, choice, body.cache_salt, group, mode, closes, has_prose)
            for prompt, sampling in zip(ask.prompts, samplings, strict=True)
            for choice in range(body.n)
        ]
        texts = backend.vocabulary.tokens
        return cls(backend, [Choice(*numbered, body, grammar, texts) for numbered in enumerate(requests)], arrived)

    async def deltas(self) -> AsyncGenerator[Delta]:
        """Closing the generator aborts what is left."""
        engine, metrics, unfinished = self._backend.engine, self._backend.metrics, dict(self._choices)
        with engine.running([choice.request for choice in unfinished.values()]) as events:
            while unfinished:
                event = await events.get()
                if isinstance(event, Failure):
                    raise ApiError(event.message, status=500 if engine.is_alive else 503)
                if choice := unfinished.get(event.id):
                    self._count(event)
                    delta = await choice.advance(event)
                    if delta.finish:
                        engine.abort(unfinished.pop(event.id).request.id)
                        metrics.requests.labels(self._mode, delta.finish).inc()
                        metrics.closed.inc(event.is_closed)
                    yield delta
        usage = self.usage()
        metrics.prompt_tokens.inc(usage["prompt_tokens"])
        metrics.cached_tokens.inc(usage["prompt_tokens_details"]["cached_tokens"])
        metrics.count_latency(self._mode, time.monotonic() - self._arrived)

    def usage(self) -> dict[str, Any]:
        firsts = [choice for choice in self._choices.values() if choice.request.choice == 0]
        prompt = sum(len(choice.request.prompt) for choice in firsts)
        completion = sum(choice.generated for choice in self._choices.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
        }

    def _count(self, progress: Progress) -> None:
        metrics, now = self._backend.metrics, time.monotonic()
        if progress.id not in self._last_heard:
            metrics.first_token.labels(self._mode).observe(now - self._arrived)
        elif progress.tokens:
            gap = (now - self._last_heard[progress.id]) / len(progress.tokens)
            metrics.between_tokens.labels(self._mode).observe(gap)
        self._last_heard[progress.id] = now
        for origin, count in Counter(token.origin for token in progress.tokens).items():
            metrics.generated_tokens.labels(origin).inc(count)


def _check_budget(grammar: Enforced, budget: int) -> None:
    shortest = grammar.preface.shortest
    if shortest is None or len(shortest) > budget:
        found = "none was found" if shortest is None else f"the shortest that was found takes {len(shortest)}"
        message = f"no valid reply fits in {budget} tokens: {found}. Raise max_tokens, or set on_budget to 'cut'"
        raise ApiError(message, "max_tokens", code="budget_too_small")


def _sampling(backend: Backend, body: Body, ask: Ask, prompt_tokens: int, has_prose: bool) -> Sampling:
    prompts, room = backend.prompts, backend.prompts.context - prompt_tokens
    if ask.max_tokens is not None and ask.max_tokens > room:
        raise prompts.too_long(
            f"the prompt has {prompt_tokens} and max_tokens asks for {ask.max_tokens} more", "max_tokens"
        )
    prompts.check_ids(body.logit_bias, "logit_bias")
    prompts.check_ids(body.stop_token_ids, "stop_token_ids")
    stop_tokens = backend.vocabulary.stop_tokens
    if has_prose:  # Only its grammar ends a structure.
        stop_tokens = frozenset(body.stop_token_ids).union(() if body.ignore_eos else stop_tokens)
    return Sampling(
        max_tokens=ask.max_tokens or room,
        min_tokens=body.min_tokens,
        temperature=body.temperature,
        top_k=body.top_k,
        top_p=body.top_p,
        min_p=body.min_p,
        seed=secrets.randbits(64) if body.seed is None else body.seed,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=body.repetition_penalty,
        logit_bias=body.logit_bias,
        stop_tokens=stop_tokens,
        top_logprobs=ask.top_logprobs,
    )
