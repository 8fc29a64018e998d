"""What OpenAI's chat and completion routes share: an envelope around a list of choices."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from decode_service.api.bodies import Body
from decode_service.api.choice import Delta
from decode_service.api.errors import ApiError
from decode_service.api.generation import Generation
from decode_service.api.parsing import Json
from decode_service.api.preparation import Ask, Backend


class Choices(ABC):
    asks: Sequence[Ask]

    def __init__(self, backend: Backend, body: Body, id_prefix: str, kind: str) -> None:
        self._backend, self._has_usage = backend, body.stream_options.include_usage
        self._envelope = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": backend.name,
        }

    def whole(self, generation: Generation, choices: list[Delta]) -> Json:
        written = [self._choice(generation, choice) for choice in choices]
        return {**self._envelope, "choices": written, "usage": _usage(generation)}

    async def events(self, generation: Generation) -> AsyncGenerator[Json]:
        for index in range(len(generation.choices)):  # Clients need the indexes to appear in order.
            if fields := self._opening():
                yield {**self._envelope, "choices": [{"index": index, **fields, "finish_reason": None}]}
        async with aclosing(generation.deltas()) as deltas:
            async for delta in deltas:
                yield {**self._envelope, "choices": [self._choice(generation, delta)]}
        if self._has_usage:
            yield {**self._envelope, "choices": [], "usage": _usage(generation)}

    def failure(self, error: ApiError) -> Json:
        return error.body()

    def _opening(self) -> Json | None:
        """The fields of a chunk that precedes a streamed choice."""
        return None

    @abstractmethod
    def _fields(self, generation: Generation, delta: Delta) -> Json:
        """Those that hold a whole choice or, in a stream, a piece of one."""

    def _choice(self, generation: Generation, delta: Delta) -> Json:
        details = delta.details | delta.notes
        own = {"guiderail": details} if details else {}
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
