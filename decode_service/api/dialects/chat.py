"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Iterable, Sequence

from decode_service.api.dialects.choices import ChoicesDialect
from decode_service.engine.messages import OutputToken, ReplyPart
from decode_service.frontend.errors import RequestError
from decode_service.frontend.generation import Generation
from decode_service.frontend.output.choice import ChoiceDelta
from decode_service.frontend.preparation import GenerationRequest
from decode_service.frontend.request.bodies import ChatBody
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.served_model import ServedModel
from decode_service.frontend.tools.call_parser import ToolCall


class Chat(ChoicesDialect):
    def __init__(self, model: ServedModel, fields: Json) -> None:
        self._body = body = ChatBody.of(fields)
        super().__init__(model, body, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        self.requests = [self._with_prompt_logprobs(request_of(body, self._ignored))]

    def full_response(self, generation: Generation, choices: list[ChoiceDelta]) -> Json:
        return super().full_response(generation, choices) | self._prompt_fields(generation, choices[0])

    def _first_chunk_fields(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def _choice_fields(self, generation: Generation, delta: ChoiceDelta) -> Json:
        body = self._body
        message: Json = {"content": delta.text or (None if delta.calls else "")}
        if delta.reasoning:  # vLLM's name, and that of SGLang and DeepSeek.
            message |= {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}
        if delta.calls:
            message["tool_calls"] = [_tool_call_json(call, body.stream) for call in delta.calls]
        logprobs = {"content": logprobs_of(self._model, delta.tokens, body.top_logprobs)} if body.logprobs else None
        if body.stream:
            return {"delta": message, "logprobs": logprobs}
        return {"message": {"role": "assistant", **message}, "logprobs": logprobs}


def request_of(body: ChatBody, ignored: Sequence[str] = ()) -> GenerationRequest:
    """Translate a chat body, which is its own prompt. `ignored` names the fields that have no effect."""
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    top_logprobs = body.top_logprobs if body.logprobs else None
    return GenerationRequest(
        body,
        prompt=body,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        top_logprobs=top_logprobs,
        ignored=ignored,
    )


def logprobs_of(model: ServedModel, tokens: Iterable[OutputToken], count: int) -> list[Json]:
    """Format the log-probabilities of the tokens outside the reasoning, each with up to `count` alternatives."""

    def entry(token: int, logprob: float | None) -> Json:
        return {"token": model.token_text(token), "logprob": logprob, "bytes": list(model.vocabulary.tokens[token])}

    return [
        {**entry(token.id, token.logprob), "top_logprobs": [entry(*top) for top in token.alternatives[:count]]}
        for token in tokens
        if token.part not in (ReplyPart.REASONING, ReplyPart.MARK)
    ]


def _tool_call_json(call: ToolCall, is_streamed: bool) -> Json:
    """Format a tool call, or a piece of one. The SDK joins the pieces, so only the first has the id and the name."""
    kind, key = ("custom", "input") if call.is_custom else ("function", "arguments")
    index, name = {"index": call.index} if is_streamed else {}, {"name": call.name} if call.id else {}
    return {**index, **({"id": call.id, "type": kind} if call.id else {}), kind: {**name, key: call.arguments}}
