"""SGLang's `/generate`. No template is applied, and each prompt of a batch may have its own settings."""

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, TypeVar

from pydantic import Field, StrictInt

from decode_service.api.errors import HttpError
from decode_service.engine.messages import FinishReason, OutputToken
from decode_service.frontend.errors import RequestError, unsupported
from decode_service.frontend.generation import Generation
from decode_service.frontend.output.choice import ChoiceDelta
from decode_service.frontend.preparation import GenerationRequest
from decode_service.frontend.request.bodies import Body, Top, as_batch
from decode_service.frontend.request.parsing import Fields, Items, Json, fresh
from decode_service.frontend.request.unread import Unread, ignored_fields, unread
from decode_service.frontend.served_model import ServedModel

T = TypeVar("T")

_DEFAULT_MAX_TOKENS = 128
_RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "sampling_seed": "seed"}
_UNSUPPORTED = ("token_ids_logprob", "input_embeds", "custom_logit_processor")
# The front end's regexes for a number count on a stop string to end it, which here never cuts a structure.
_NUMBER_REGEXES = {rf"{digits}[ \n]*": rf"{digits}[ \n]?" for digits in ("[-+]?[0-9]+", r"[-+]?[0-9]*\.?[0-9]+")}
_PAUSE_FACTOR = 4  # After an event, none is sent for so many times as long as that took, unless it is the last.

Start = Annotated[int, Field(ge=-1)]


class SamplingParams(Body):
    """One prompt's `sampling_params` under OpenAI's names, merged with the unknown fields beside it."""

    max_tokens: int | None = Field(None, ge=0)


class GenerateBody(Fields):
    """The body of SGLang's `/generate`. Guiderail's own fields may stand here, or in `sampling_params`."""

    text: str | Items[str] | None = None
    input_ids: Items[StrictInt] | Items[Items[StrictInt]] | None = None
    sampling_params: Json | Items[Json] = fresh(dict)
    stream: bool = False
    return_logprob: bool | Items[bool] = False
    logprob_start_len: Start | Items[Start] | None = None
    top_logprobs_num: Top | Items[Top] = 0
    return_text_in_logprobs: bool = False


class Generate:
    def __init__(self, model: ServedModel, fields: Json) -> None:
        self._model, self._id, self._arrived = model, uuid.uuid4().hex, time.monotonic()
        self._body = body = GenerateBody.of(fields)
        if (body.text is None) == (body.input_ids is None):
            raise RequestError("a request takes either text or input_ids", "text")
        given = body.input_ids if body.text is None else body.text
        prompts = as_batch(given)
        names = "sampling_params", "return_logprob", "logprob_start_len", "top_logprobs_num"
        params, *columns = (_per_prompt(getattr(body, name), len(prompts), name) for name in names)
        bodies = {key: self._sampling_params(one) for key, one in {id(one): one for one in params}.items()}
        ignored = ignored_fields(self._unread(bodies.values()))
        rows = zip(prompts, (bodies[id(one)] for one in params), *columns, strict=True)
        self.requests: Sequence[GenerationRequest] = [_request_of(*row)._replace(ignored=ignored) for row in rows]
        self._request_by_choice = [request for request in self.requests for _ in range(request.body.n)]
        self._is_list = prompts == given or len(self._request_by_choice) > 1
        self._outputs, self._due = [*map(ChoiceDelta, range(len(self._request_by_choice)))], 0.0  # Of a stream.

    def full_response(self, generation: Generation, choices: list[ChoiceDelta]) -> Json | list[Json]:
        replies = [self._reply(generation, choice) for choice in choices]
        return replies if self._is_list else replies[0]

    def first_events(self, generation: Generation) -> Iterable[Json]:
        return ()

    def events(self, generation: Generation, delta: ChoiceDelta) -> Iterator[Json]:
        """Yield a cumulative event, if one is due. Each repeats all before it, so they get rarer as they grow."""
        (output := self._outputs[delta.index]).extend(delta)
        if (start := time.monotonic()) >= self._due or output.finish_reason:
            yield self._reply(generation, output) | ({"index": delta.index} if self._is_list else {})
            self._due = start + (1 + _PAUSE_FACTOR) * (time.monotonic() - start)

    def error_event(self, error: HttpError) -> Json:
        return error.body()

    def _sampling_params(self, params: Json) -> SamplingParams:
        """Validate one `sampling_params` object, together with the fields that were given beside it."""
        outer = self._body.others
        inner = {_RENAMED.get(name, name): value for name, value in params.items() if value is not None}
        if both := [name for name in outer if inner.get(name, outer[name]) != outer[name]]:
            raise RequestError(f"{both[0]} is given both in sampling_params and beside it", both[0])
        fields = outer | inner
        for name in _UNSUPPORTED:
            if fields.get(name):
                raise unsupported(name)
        if isinstance(stop := fields.get("stop"), list) and " " in stop and str(fields.get("regex")) in _NUMBER_REGEXES:
            fields["regex"] = _NUMBER_REGEXES[fields["regex"]]
        return SamplingParams.of(fields | {"stream": self._body.stream})

    def _unread(self, bodies: Iterable[SamplingParams]) -> Iterator[Unread]:
        """Yield each unread field under the path at which it was given.

        Those beside `sampling_params` are in every body, and are yielded once.
        """
        for index, body in enumerate(bodies):
            within = (
                ("sampling_params", index) if isinstance(self._body.sampling_params, list) else ("sampling_params",)
            )
            for one in unread(body):
                if one.path[0] not in self._body.others:
                    yield one._replace(path=within + one.path)
                elif not index:
                    yield one

    def _reply(self, generation: Generation, output: ChoiceDelta) -> Json:
        request, choice = self._request_by_choice[output.index], generation.choices[output.index]
        prompt, text = choice.engine_request.prompt, output.text
        info: Json = {
            "id": f"{self._id}-{output.index}",
            "finish_reason": None,
            "prompt_tokens": len(prompt),
            "completion_tokens": choice.completion_tokens,
            "cached_tokens": choice.cached_tokens,
        }
        if request.top_logprobs is not None:
            first = OutputToken(prompt[-1 if request.scored_after is None else request.scored_after])
            for side, tokens in (("input", [first, *output.scored_prompt]), ("output", output.tokens)):
                info[f"{side}_token_logprobs"] = [self._logprob_entry(token.id, token.logprob) for token in tokens]
                if request.top_logprobs:
                    tops = (token.alternatives[: request.top_logprobs] for token in tokens)
                    info[f"{side}_top_logprobs"] = [[self._logprob_entry(*one) for one in top] or None for top in tops]
        if output.finish_reason:
            is_cut = output.finish_reason == FinishReason.LENGTH
            reason = {"length": choice.completion_tokens} if is_cut else {"matched": output.stopped_by}
            info["finish_reason"] = {"type": output.finish_reason, **reason}
            info |= {"e2e_latency": time.monotonic() - self._arrived, "guiderail": output.details}
        if request.body.regex in _NUMBER_REGEXES.values():
            text = text.rstrip(" \n")
        return {"text": text, "output_ids": [token.id for token in output.tokens], "meta_info": info}

    def _logprob_entry(self, token: int, logprob: float | None) -> list[Any]:
        return [logprob, token, self._model.token_text(token) if self._body.return_text_in_logprobs else None]


def _request_of(
    prompt: str | list[int], body: Body, return_logprob: bool, start: int | None, top: int
) -> GenerationRequest:
    if start is None:  # A request for no new tokens can only be after the prompt's scores.
        start = 0 if body.max_tokens == 0 else -1
    scored_after = start if return_logprob and start >= 0 else None
    return GenerationRequest(
        body,
        prompt,
        max_tokens=body.max_tokens,
        default_max_tokens=_DEFAULT_MAX_TOKENS,
        top_logprobs=top if return_logprob else None,
        scored_after=scored_after,
    )


def _per_prompt(value: T | list[T], count: int, name: str) -> list[T]:
    """Return a field's value for each of `count` prompts, from a list or by repeating a single value."""
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} entries, for {count} prompts", name)
    return value
