"""One API request on its way through the engine, whatever route it came by."""

import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from decode_service.api.bodies import MAX_CHOICES, Body
from decode_service.api.constraints import constraint_of
from decode_service.api.errors import ApiError
from decode_service.api.prompts import Prompts
from decode_service.api.text import TextStream
from decode_service.engine.client import EngineClient
from decode_service.engine.messages import Failure, Finish, Progress, Request, Sampling, Token
from decode_service.grammars.plans import Enforced, Plans
from decode_service.metrics import Metrics
from shared.snapshot import read_warnings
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


@dataclass
class Delta:
    """A piece of one choice, or all of it. `tokens` are those that have text."""

    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    finish: Finish | None = None


@dataclass
class _Choice:
    index: int
    request: Request
    text: TextStream
    generated: int = 0
    cached_tokens: int = 0


class Generation:
    """By the time that one exists, everything that could make the request a 4xx has been checked."""

    def __init__(
        self,
        backend: Backend,
        requests: Sequence[Request],
        stops: Sequence[str],
        grammar: Enforced | None,
        arrived: float,
    ) -> None:
        self._backend = backend
        self._grammar = grammar
        self._arrived = arrived
        self._mode = "strict" if grammar else "plain"
        self._choices = {
            request.id: _Choice(index, request, TextStream(stops)) for index, request in enumerate(requests)
        }

    def __len__(self) -> int:
        return len(self._choices)

    @classmethod
    async def prepare(cls, backend: Backend, body: Body, ask: Ask, arrived: float) -> "Generation":
        constraint = constraint_of(body)
        if len(ask.prompts) * body.n > MAX_CHOICES:
            raise ApiError(f"a request may ask for at most {MAX_CHOICES} choices in all", "n")
        samplings = [_sampling(backend, body, ask, len(prompt), constraint is not None) for prompt in ask.prompts]
        grammar = await backend.plans.get(constraint) if constraint else None
        plan = grammar.plan if grammar else None
        requests = [
            Request(next(backend.engine.ids), prompt, sampling, plan, choice, body.cache_salt)
            for prompt, sampling in zip(ask.prompts, samplings, strict=True)
            for choice in range(body.n)
        ]
        stops = [] if constraint else [body.stop] if isinstance(body.stop, str) else body.stop
        return cls(backend, requests, stops, grammar, arrived)

    async def deltas(self) -> AsyncGenerator[Delta]:
        """Closing the generator aborts what is left."""
        engine, metrics, unfinished = self._backend.engine, self._backend.metrics, dict(self._choices)
        with engine.running([choice.request for choice in unfinished.values()]) as events:
            while unfinished:
                event = await events.get()
                if isinstance(event, Failure):
                    raise ApiError(event.message, status=500 if engine.is_alive else 503)
                if choice := unfinished.get(event.id):
                    delta = self._advance(choice, event)
                    if delta.finish:
                        engine.abort(unfinished.pop(event.id).request.id)
                        metrics.requests.labels(self._mode, delta.finish).inc()
                    yield delta
        usage = self.usage()
        metrics.prompt_tokens.inc(usage["prompt_tokens"])
        metrics.cached_tokens.inc(usage["prompt_tokens_details"]["cached_tokens"])
        metrics.latency.labels(self._mode).observe(time.monotonic() - self._arrived)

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

    def details(self) -> dict[str, Any]:
        """A finished choice's `guiderail` object."""
        if self._grammar is None:
            return {"grammar": None}
        version = self._grammar.version
        registered = {"subject": version.subject, "version": version.version} if version else {}
        warnings = read_warnings(self._grammar.plan.snapshot)
        return {"grammar": {"hash": self._grammar.digest, **registered, **({"warnings": warnings} if warnings else {})}}

    def _advance(self, choice: _Choice, progress: Progress) -> Delta:
        metrics, before = self._backend.metrics, choice.generated
        if not before:
            metrics.first_token.labels(self._mode).observe(time.monotonic() - self._arrived)
        choice.cached_tokens = progress.cached_tokens
        delta = Delta(choice.index, finish=progress.finish)
        for token in progress.tokens:
            choice.generated += 1
            if token.id not in choice.request.sampling.stop_tokens:
                delta.tokens.append(token)
                delta.text += choice.text.push(self._backend.vocabulary.tokens[token.id])
            if choice.text.stopped:
                delta.finish = "stop"
                break
        if delta.finish:
            delta.text += choice.text.flush()
        metrics.generated_tokens.inc(choice.generated - before)
        return delta


def _sampling(backend: Backend, body: Body, ask: Ask, prompt_tokens: int, is_constrained: bool) -> Sampling:
    prompts, room = backend.prompts, backend.prompts.context - prompt_tokens
    if ask.max_tokens is not None and ask.max_tokens > room:
        raise prompts.too_long(
            f"the prompt has {prompt_tokens} and max_tokens asks for {ask.max_tokens} more", "max_tokens"
        )
    prompts.check_ids(body.logit_bias, "logit_bias")
    prompts.check_ids(body.stop_token_ids, "stop_token_ids")
    stop_tokens = backend.vocabulary.stop_tokens
    if not is_constrained:  # Only its grammar ends a constrained reply.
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
