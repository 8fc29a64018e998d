"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Iterable, Sequence

from decode_service.api.dialects.choices import Choices
from decode_service.engine.messages import OutputToken, ReplyPart
from decode_service.frontend.errors import RequestError
from decode_service.frontend.generation import Generation
from decode_service.frontend.output.choice import ChoiceDelta
from decode_service.frontend.preparation import GenerationRequest
from decode_service.frontend.request.bodies import ChatBody
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.served_model import ServedModel
from decode_service.frontend.tools.call_parser import ToolCall


class Chat(Choices):
    def __init__(self, backend: ServedModel, fields: Json) -> None:
        self._body = body = ChatBody.of(fields)
        super().__init__(backend, body, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        self.asks = [self._scoring_prompt(request_of(body, self._ignored))]

    def whole(self, generation: Generation, choices: list[ChoiceDelta]) -> Json:
        return super().whole(generation, choices) | self._about_prompt(generation, choices[0])

    def _opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def _fields(self, generation: Generation, delta: ChoiceDelta) -> Json:
        body = self._body
        message: Json = {"content": delta.text or (None if delta.calls else "")}
        if delta.reasoning:  # vLLM's name, and that of SGLang and DeepSeek.
            message |= {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}
        if delta.calls:
            message["tool_calls"] = [_call(call, body.stream) for call in delta.calls]
        logprobs = {"content": logprobs_of(self._backend, delta.tokens, body.top_logprobs)} if body.logprobs else None
        held = {"delta": message} if body.stream else {"message": {"role": "assistant", **message}}
        return {**held, "logprobs": logprobs}


def request_of(body: ChatBody, ignored: Sequence[str] = ()) -> GenerationRequest:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    top_logprobs = body.top_logprobs if body.logprobs else None
    return GenerationRequest(
        body, body, body.max_completion_tokens or body.max_tokens, top_logprobs=top_logprobs, ignored=ignored
    )


def logprobs_of(backend: ServedModel, tokens: Iterable[OutputToken], count: int) -> list[Json]:
    def entry(token: int, logprob: float | None) -> Json:
        return {"token": backend.shown(token), "logprob": logprob, "bytes": list(backend.vocabulary.tokens[token])}

    return [
        {**entry(token.id, token.logprob), "top_logprobs": [entry(*top) for top in token.alternatives[:count]]}
        for token in tokens
        if token.part not in (ReplyPart.REASONING, ReplyPart.MARK)
    ]


def _call(call: ToolCall, is_streamed: bool) -> Json:
    """The SDK joins a call's pieces, so only the first may have its id and name."""
    kind, key = ("custom", "input") if call.is_custom else ("function", "arguments")
    index, name = {"index": call.index} if is_streamed else {}, {"name": call.name} if call.id else {}
    return {**index, **({"id": call.id, "type": kind} if call.id else {}), kind: {**name, key: call.arguments}}
