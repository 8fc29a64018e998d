"""SGLang's `/generate`. No template is applied, and each prompt of a batch may have its own settings."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import aclosing
from typing import Annotated, Any, TypeVar

from pydantic import Field, StrictInt

from decode_service.api.errors import HttpError
from decode_service.engine.messages import FinishReason, OutputToken
from decode_service.frontend.errors import RequestError, unsupported
from decode_service.frontend.generation import Generation
from decode_service.frontend.output.choice import ChoiceDelta
from decode_service.frontend.preparation import GenerationRequest
from decode_service.frontend.request.bodies import Body, Top, as_batch
from decode_service.frontend.request.parsing import Fields, Items, Json
from decode_service.frontend.request.unread import Unread, ignored_fields, unread
from decode_service.frontend.served_model import ServedModel

T = TypeVar("T")

_PLAIN_TOKENS = 128
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
_UNSUPPORTED = ("token_ids_logprob", "image_data", "input_embeds", "custom_logit_processor")
# The front end's regexes for a number count on a stop string to end it, which here never cuts a structure.
_NUMBERS = {rf"{digits}[ \n]*": rf"{digits}[ \n]?" for digits in ("[-+]?[0-9]+", r"[-+]?[0-9]*\.?[0-9]+")}
_REST = 4  # After an event, none is sent for so many times as long as that took, unless it is the last.

Start = Annotated[int, Field(ge=-1)]


class SamplingParams(Body):
    max_tokens: int | None = Field(None, ge=0)


class GenerateBody(Fields):
    """Guiderail's own fields may stand here, or in `sampling_params`."""

    text: str | Items[str] | None = None
    input_ids: Items[StrictInt] | Items[Items[StrictInt]] | None = None
    sampling_params: Json | Items[Json] = {}
    stream: bool = False
    return_logprob: bool | Items[bool] = False
    logprob_start_len: Start | Items[Start] | None = None
    top_logprobs_num: Top | Items[Top] = 0
    return_text_in_logprobs: bool = False


class Generate:
    def __init__(self, backend: ServedModel, fields: Json) -> None:
        self._backend, self._id, self._arrived = backend, uuid.uuid4().hex, time.monotonic()
        self._body = body = GenerateBody.of(fields)
        if (body.text is None) == (body.input_ids is None):
            raise RequestError("a request takes either text or input_ids", "text")
        given = body.input_ids if body.text is None else body.text
        prompts = as_batch(given)
        names = "sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num"
        params, *columns = (_each(getattr(body, name), len(prompts), name) for name in names)
        bodies = {key: self._settings(one) for key, one in {id(one): one for one in params}.items()}
        ignored = ignored_fields(self._unread(bodies.values()))
        rows = zip(prompts, (bodies[id(one)] for one in params), *columns, strict=True)
        self.asks: Sequence[GenerationRequest] = [_ask(*row)._replace(ignored=ignored) for row in rows]
        self._owners = [ask for ask in self.asks for _ in range(ask.body.n)]
        self._is_list = prompts == given or len(self._owners) > 1

    def whole(self, generation: Generation, choices: list[ChoiceDelta]) -> Json | list[Json]:
        replies = [self._reply(generation, choice) for choice in choices]
        return replies if self._is_list else replies[0]

    async def events(self, generation: Generation) -> AsyncGenerator[Json]:
        """Each repeats all that came before it, so they get rarer as they grow."""
        wholes, due = [ChoiceDelta(index) for index in range(len(generation.choices))], 0.0
        async with aclosing(generation.deltas()) as deltas:
            async for delta in deltas:
                (whole := wholes[delta.index]).extend(delta)
                if (start := time.monotonic()) >= due or whole.finish:
                    reply = await asyncio.to_thread(self._reply, generation, whole)
                    yield reply | ({"index": delta.index} if self._is_list else {})
                    due = start + (1 + _REST) * (time.monotonic() - start)

    def failure(self, error: HttpError) -> Json:
        return error.body()

    def _settings(self, params: Json) -> SamplingParams:
        outer = self._body.others
        inner = {_RENAMED.get(name, name): value for name, value in params.items() if value is not None}
        if both := [name for name in outer if inner.get(name, outer[name]) != outer[name]]:
            raise RequestError(f"{both[0]} is given both in sampling_params and beside it", both[0])
        fields = outer | inner
        for name in _UNSUPPORTED:
            if fields.get(name):
                raise unsupported(name)
        if isinstance(stop := fields.get("stop"), list) and " " in stop and str(fields.get("regex")) in _NUMBERS:
            fields["regex"] = _NUMBERS[fields["regex"]]
        return SamplingParams.of(fields | {"stream": self._body.stream})

    def _unread(self, bodies: Iterable[SamplingParams]) -> Iterator[Unread]:
        """Each field under the path at which it was given. Those beside `sampling_params` are in every body."""
        for index, body in enumerate(bodies):
            within = (
                ("sampling_params", index) if isinstance(self._body.sampling_params, list) else ("sampling_params",)
            )
            for one in unread(body):
                if one.path[0] not in self._body.others:
                    yield one._replace(path=within + one.path)
                elif not index:
                    yield one

    def _reply(self, generation: Generation, whole: ChoiceDelta) -> Json:
        ask, choice = self._owners[whole.index], generation.choices[whole.index]
        prompt, text = choice.request.prompt, whole.text
        info: Json = {
            "id": f"{self._id}-{whole.index}",
            "finish_reason": None,
            "prompt_tokens": len(prompt),
            "completion_tokens": choice.generated,
            "cached_tokens": choice.cached_tokens,
        }
        if ask.top_logprobs is not None:
            first = OutputToken(prompt[-1 if ask.scored_after is None else ask.scored_after])
            for side, tokens in (("input", [first, *whole.scored]), ("output", whole.tokens)):
                info[f"{side}_token_logprobs"] = [self._entry(token.id, token.logprob) for token in tokens]
                if ask.top_logprobs:
                    tops = ([self._entry(*top) for top in token.alternatives] or None for token in tokens)
                    info[f"{side}_top_logprobs"] = list(tops)
        if whole.finish:
            is_cut = whole.finish == FinishReason.LENGTH
            reason = {"length": choice.generated} if is_cut else {"matched": whole.stopped_by}
            info["finish_reason"] = {"type": whole.finish, **reason}
            info |= {"e2e_latency": time.monotonic() - self._arrived, "guiderail": whole.details}
        if ask.body.regex in _NUMBERS.values():
            text = text.rstrip(" \n")
        return {"text": text, "output_ids": [token.id for token in whole.tokens], "meta_info": info}

    def _entry(self, token: int, logprob: float | None) -> list[Any]:
        return [logprob, token, self._backend.shown(token) if self._body.return_text_in_logprobs else None]


def _ask(prompt: str | list[int], body: Body, is_scored: bool, start: int | None, top: int) -> GenerationRequest:
    if start is None:  # A request for no new tokens can only be after the prompt's scores.
        start = 0 if body.max_tokens == 0 else -1
    scored_after = start if is_scored and start >= 0 else None
    return GenerationRequest(body, prompt, body.max_tokens, _PLAIN_TOKENS, top if is_scored else None, scored_after)


def _each(value: T | list[T], count: int, name: str) -> list[T]:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} entries, for {count} prompts", name)
    return value
