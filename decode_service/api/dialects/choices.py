"""What OpenAI's chat and completion routes share: an envelope around a list of choices."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from decode_service.api.errors import HttpError
from decode_service.engine.messages import OutputToken
from decode_service.frontend.errors import RequestError
from decode_service.frontend.generation import Generation
from decode_service.frontend.output.choice import ChoiceDelta
from decode_service.frontend.preparation import GenerationRequest
from decode_service.frontend.request.bodies import ChoicesBody
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.request.unread import ignored_fields, unread
from decode_service.frontend.served_model import ServedModel


class ChoicesDialect(ABC):
    """The base of the dialects that reply with a list of choices. A subclass supplies each choice's fields."""

    requests: Sequence[GenerationRequest]

    def __init__(self, model: ServedModel, body: ChoicesBody, id_prefix: str, object_type: str) -> None:
        if body.stream and body.prompt_logprobs:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        self._model, self._includes_usage = model, body.stream_options.include_usage
        self._returns_ids, self._prompt_logprobs = body.return_token_ids, None if body.stream else body.prompt_logprobs
        self._ignored = ignored_fields(unread(body, model.tokenizer.template.names))
        self._envelope = {
            "id": f"{id_prefix}-{secrets.token_hex(16)}",
            "object": object_type,
            "created": int(time.time()),
            "model": model.adapter_in(body.model) or model.name,
        }

    def full_response(self, generation: Generation, choices: list[ChoiceDelta]) -> Json:
        written = [self._choice_json(generation, choice) for choice in choices]
        return {**self._envelope, "choices": written, "usage": _usage(generation)}

    def first_events(self, generation: Generation) -> Iterator[Json]:
        for index in range(len(generation.choices)):  # Clients need the indexes to appear in order.
            if fields := self._first_chunk_fields():
                prompt = {} if index else self._prompt_fields(generation, ChoiceDelta(index))
                yield {**self._envelope, "choices": [{"index": index, **fields, "finish_reason": None}], **prompt}

    def events(self, generation: Generation, delta: ChoiceDelta) -> Iterator[Json]:
        yield {**self._envelope, "choices": [self._choice_json(generation, delta)]}
        if self._includes_usage and generation.is_finished:
            yield {**self._envelope, "choices": [], "usage": _usage(generation)}

    def error_event(self, error: HttpError) -> Json:
        return error.body()

    def _first_chunk_fields(self) -> Json | None:
        """Return the fields of the chunk that opens a streamed choice, if the dialect sends one."""
        return None

    @abstractmethod
    def _choice_fields(self, generation: Generation, delta: ChoiceDelta) -> Json:
        """Return the fields that hold a choice's content or, in a stream, a piece of it."""

    def _with_prompt_logprobs(self, request: GenerationRequest) -> GenerationRequest:
        """Extend a request with what `prompt_logprobs` needs of the engine, if that was asked for."""
        if self._prompt_logprobs is None:
            return request
        return request._replace(top_logprobs=max(request.top_logprobs or 0, self._prompt_logprobs), scored_after=0)

    def _prompt_fields(self, generation: Generation, delta: ChoiceDelta) -> Json:
        """Return vLLM's fields about a choice's prompt, if asked for. Its first token has no log-probability."""
        ids = {"prompt_token_ids": generation.choices[delta.index].engine_request.prompt} if self._returns_ids else {}
        if self._prompt_logprobs is None:
            return ids
        return {**ids, "prompt_logprobs": [None, *map(self._ranked_logprobs, delta.scored_prompt)]}

    def _ranked_logprobs(self, token: OutputToken) -> Json:
        """Build one entry of `prompt_logprobs`: the token and its likeliest alternatives, by their ids."""
        likeliest = ((*top, rank) for rank, top in enumerate(token.alternatives[: self._prompt_logprobs], 1))
        return {
            str(one): {"logprob": logprob, "rank": rank, "decoded_token": self._model.token_text(one)}
            for one, logprob, rank in ((token.id, token.logprob, token.rank), *likeliest)
        }

    def _choice_json(self, generation: Generation, delta: ChoiceDelta) -> Json:
        choice = {"index": delta.index, **self._choice_fields(generation, delta), "finish_reason": delta.finish_reason}
        if self._returns_ids:
            choice["token_ids"] = delta.token_ids
        if delta.details or delta.notes:
            choice["guiderail"] = delta.details | delta.notes
        return choice


def _usage(generation: Generation) -> Json:
    usage = generation.usage()
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
