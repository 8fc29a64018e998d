"""What differs between the chat and the completion route: how a body is read, and how a choice is written."""

from collections import Counter
from typing import Any, Protocol

from decode_service.api.bodies import MAX_CHOICES, Body, ChatBody, CompletionBody
from decode_service.api.choice import Delta
from decode_service.api.constraints import constraint_of
from decode_service.api.errors import ApiError
from decode_service.api.generation import Ask, Backend

Json = dict[str, Any]

_COMPLETION_TOKENS = 16  # OpenAI's default for this route.


class Dialect(Protocol):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, backend: Backend, data: bytes) -> None: ...

    @property
    def body(self) -> Body: ...

    def ask(self) -> Ask:
        """Blocks while it tokenizes."""

    def opening(self, index: int) -> Json | None:
        """The fields of a chunk that precedes a streamed choice."""

    def choice(self, delta: Delta) -> Json:
        """The fields that hold a whole choice or, in a stream, a piece of one."""


class Chat:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, backend: Backend, data: bytes) -> None:
        self.body = ChatBody.parse(data)
        self._backend = backend

    def ask(self) -> Ask:
        body = self.body
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        top_logprobs = body.top_logprobs if body.logprobs else None
        return Ask([self._backend.prompts.of_chat(body)], body.max_completion_tokens or body.max_tokens, top_logprobs)

    def opening(self, index: int) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def choice(self, delta: Delta) -> Json:
        entries = [
            {**self._entry(token.id, token.logprob), "top_logprobs": [self._entry(*top) for top in token.alternatives]}
            for token in delta.tokens
            if self.body.logprobs
        ]
        logprobs = {"content": entries} if self.body.logprobs else None
        if self.body.stream:
            return {"delta": {"content": delta.text}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": delta.text}, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float | None) -> Json:
        return {
            "token": _shown(self._backend, token),
            "logprob": logprob,
            "bytes": list(self._backend.vocabulary.tokens[token]),
        }


class Completion:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, backend: Backend, data: bytes) -> None:
        self.body = CompletionBody.parse(data)
        self._backend = backend
        self._offsets = Counter[int]()

    def ask(self) -> Ask:
        body, prompts = self.body, self._backend.prompts
        if body.echo and body.logprobs is not None:
            raise ApiError("echo is not supported together with logprobs", "echo", code="unsupported_parameter")
        if len(body.prompts()) > MAX_CHOICES:
            raise ApiError(f"a request may hold at most {MAX_CHOICES} prompts", "prompt")
        tokens = [prompts.of_completion(prompt) for prompt in body.prompts()]
        default = min(_COMPLETION_TOKENS, prompts.context - max(map(len, tokens)))
        # That default would cut nearly any document short.
        return Ask(tokens, body.max_tokens or (None if constraint_of(body) else default), body.logprobs)

    def opening(self, index: int) -> Json | None:
        return {"text": self._echo(index), "logprobs": None} if self.body.echo else None

    def choice(self, delta: Delta) -> Json:
        text = delta.text if self.body.stream else self._echo(delta.index) + delta.text
        return {"text": text, "logprobs": None if self.body.logprobs is None else self._logprobs(delta)}

    def _echo(self, index: int) -> str:
        return self._backend.prompts.text_of(self.body.prompts()[index // self.body.n]) if self.body.echo else ""

    def _logprobs(self, delta: Delta) -> Json:
        texts, offsets = [_shown(self._backend, token.id) for token in delta.tokens], []
        for text in texts:
            offsets.append(self._offsets[delta.index])
            self._offsets[delta.index] += len(text)
        tops = [{_shown(self._backend, top): logprob for top, logprob in token.alternatives} for token in delta.tokens]
        logprobs = [token.logprob for token in delta.tokens]
        return {"tokens": texts, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}


def _shown(backend: Backend, token: int) -> str:
    vocabulary = backend.vocabulary
    text = vocabulary.tokens[token].decode(errors="replace")
    return text or next((name for name, named in vocabulary.named.items() if named == token), "")
