"""What OpenAI's chat and completion routes share: an envelope around a list of choices."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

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


class Choices(ABC):
    asks: Sequence[GenerationRequest]

    def __init__(self, backend: ServedModel, body: ChoicesBody, id_prefix: str, kind: str) -> None:
        if body.stream and body.prompt_logprobs:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        self._backend, self._has_usage = backend, body.stream_options.include_usage
        self._returns_ids, self._prompt_top = body.return_token_ids, None if body.stream else body.prompt_logprobs
        self._ignored = ignored_fields(unread(body, backend.prompts.template.names))
        self._envelope = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": backend.name,
        }

    def whole(self, generation: Generation, choices: list[ChoiceDelta]) -> Json:
        written = [self._choice(generation, choice) for choice in choices]
        return {**self._envelope, "choices": written, "usage": _usage(generation)}

    async def events(self, generation: Generation) -> AsyncGenerator[Json]:
        for index in range(len(generation.choices)):  # Clients need the indexes to appear in order.
            if fields := self._opening():
                prompt = {} if index else self._about_prompt(generation, ChoiceDelta(index))
                yield {**self._envelope, "choices": [{"index": index, **fields, "finish_reason": None}], **prompt}
        async with aclosing(generation.deltas()) as deltas:
            async for delta in deltas:
                yield {**self._envelope, "choices": [self._choice(generation, delta)]}
        if self._has_usage:
            yield {**self._envelope, "choices": [], "usage": _usage(generation)}

    def failure(self, error: HttpError) -> Json:
        return error.body()

    def _opening(self) -> Json | None:
        """The fields of a chunk that precedes a streamed choice."""
        return None

    @abstractmethod
    def _fields(self, generation: Generation, delta: ChoiceDelta) -> Json:
        """Those that hold a whole choice or, in a stream, a piece of one."""

    def _scoring_prompt(self, ask: GenerationRequest) -> GenerationRequest:
        """The same, with what `prompt_logprobs` needs of the engine."""
        if self._prompt_top is None:
            return ask
        return ask._replace(top_logprobs=max(ask.top_logprobs or 0, self._prompt_top), scored_after=0)

    def _about_prompt(self, generation: Generation, delta: ChoiceDelta) -> Json:
        """vLLM's fields for a choice's prompt, if they were asked for. Its first token has no log-probability."""
        ids = {"prompt_token_ids": generation.choices[delta.index].request.prompt} if self._returns_ids else {}
        if self._prompt_top is None:
            return ids
        return {**ids, "prompt_logprobs": [None, *map(self._ranked, delta.scored)]}

    def _ranked(self, token: OutputToken) -> Json:
        likeliest = ((*top, rank) for rank, top in enumerate(token.alternatives[: self._prompt_top], 1))
        return {
            str(one): {"logprob": logprob, "rank": rank, "decoded_token": self._backend.shown(one)}
            for one, logprob, rank in ((token.id, token.logprob, token.rank), *likeliest)
        }

    def _choice(self, generation: Generation, delta: ChoiceDelta) -> Json:
        details = delta.details | delta.notes
        own: Json = {"token_ids": delta.token_ids} if self._returns_ids else {}
        own |= {"guiderail": details} if details else {}
        return {"index": delta.index, **self._fields(generation, delta), "finish_reason": delta.finish, **own}


def _usage(generation: Generation) -> Json:
    usage = generation.usage()
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
