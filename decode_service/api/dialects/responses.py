"""OpenAI's `/v1/responses`, with nothing stored. A full response is built by the same steps as a stream."""

import time
import uuid
from collections.abc import Iterator, Sequence
from itertools import count

from decode_service.api.dialects.chat import logprobs_of, request_of
from decode_service.api.dialects.responses_body import ResponsesBody
from decode_service.api.errors import HttpError
from decode_service.engine.messages import FinishReason
from decode_service.frontend.generation import Generation
from decode_service.frontend.output.choice import ChoiceDelta
from decode_service.frontend.preparation import GenerationRequest
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.request.unread import ignored_fields, unread
from decode_service.frontend.served_model import ServedModel

# For each type of item: the prefix of its ids, the stem of its events, and the key of the text that they build.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class Responses:
    """Builds a response's output items, with an event for each change.

    An event refers to objects that go on changing, so it must be serialized before the next is made.
    """

    def __init__(self, model: ServedModel, fields: Json) -> None:
        body = ResponsesBody.of(fields)
        ignored = ignored_fields(unread(body, model.tokenizer.template.names))
        self._chat = chat = body.as_chat(fields)
        self.requests: Sequence[GenerationRequest] = [request_of(chat, ignored)]
        self._model, self._namespaced_tools, self._sequence_numbers = model, body.namespaced_tools, count()
        self._items: list[Json] = []
        self._logprobs: list[Json] = []  # Of text that is still held back.
        self._response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.adapter_in(body.model) or model.name,
            "status": "in_progress",
            "output": self._items,
            "store": False,
            "parallel_tool_calls": chat.parallel_tool_calls,
            "tools": fields.get("tools") or [],
            "tool_choice": fields.get("tool_choice") or "auto",
            **body.model_dump(include={"instructions", "max_output_tokens", "metadata"}),
            **body.with_defaults(model.sampling_defaults).model_dump(include={"temperature", "top_p"}),
        }

    def full_response(self, generation: Generation, choices: list[ChoiceDelta]) -> Json:
        *_, last = self.events(generation, choices[0])
        response: Json = last["response"]
        return response

    def first_events(self, generation: Generation) -> Iterator[Json]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def error_event(self, error: HttpError) -> Json:
        self._response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self._response)

    def events(self, generation: Generation, delta: ChoiceDelta) -> Iterator[Json]:
        """Apply a delta to the response, and yield the events that report it."""
        if delta.reasoning:
            yield from self._open_item("reasoning", summary=[], content=[{"type": "reasoning_text", "text": ""}])
            yield self._append(delta.reasoning)
        self._logprobs += logprobs_of(self._model, delta.tokens, self._chat.top_logprobs) if self._chat.logprobs else []
        needs_empty_message = (
            delta.finish_reason and not delta.calls and all(item["type"] == "reasoning" for item in self._items)
        )
        if delta.text or needs_empty_message or (self._logprobs and self._is_open("message")):
            logprobs, self._logprobs = self._logprobs, []
            yield from self._open_item("message", role="assistant", content=[])
            self._text_holder()["logprobs"] += logprobs
            extension = {"guiderail": delta.notes} if delta.notes else {}
            yield self._append(delta.text) | {"logprobs": logprobs} | extension
        for call in delta.calls:
            if call.id:
                yield from self._close_item("completed")
                kind = "custom_tool_call" if call.is_custom else "function_call"
                names = self._namespaced_tools.get(call.name, {"name": call.name})
                yield from self._open_item(kind, call_id=call.id, **names, **{_ITEMS[kind][2]: ""})
            yield self._append(call.arguments)
        if delta.finish_reason:
            status = "incomplete" if delta.finish_reason == FinishReason.LENGTH else "completed"
            yield from self._close_item(status)
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
            self._response |= {"status": status, "incomplete_details": details, "usage": _usage(generation)}
            yield self._event(status, response=self._response | {"guiderail": delta.details})

    def _is_open(self, kind: str | None = None) -> bool:
        return any(item["status"] == "in_progress" and kind in (None, item["type"]) for item in self._items[-1:])

    def _open_item(self, kind: str, **fields: object) -> Iterator[Json]:
        """Close the last output item and start one of this kind, unless one of this kind is still open."""
        if self._is_open(kind):
            return
        yield from self._close_item("completed")
        item: Json = {"type": kind, "id": f"{_ITEMS[kind][0]}_{uuid.uuid4().hex}", "status": "in_progress", **fields}
        self._items.append(item)
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=item)
        if kind == "message":
            item["content"].append({"type": "output_text", "text": "", "annotations": [], "logprobs": []})
            yield self._item_event("content_part.added", part=self._text_holder())

    def _append(self, text: str) -> Json:
        """Add text to the open item, and return the event that reports it."""
        _, stem, key = _ITEMS[self._items[-1]["type"]]
        self._text_holder()[key] += text
        return self._item_event(f"{stem}.delta", delta=text)

    def _close_item(self, status: str) -> Iterator[Json]:
        if not self._is_open():
            return
        item, holder = self._items[-1], self._text_holder()
        _, stem, key = _ITEMS[item["type"]]
        yield self._item_event(
            f"{stem}.done", **{name: holder[name] for name in (key, "logprobs", "name") if name in holder}
        )
        if item["type"] == "message":
            yield self._item_event("content_part.done", part=holder)
        item["status"] = status
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _text_holder(self) -> Json:
        """Return the object that holds the last item's text: its content part, or else the item itself."""
        holder: Json = self._items[-1].get("content", self._items)[-1]
        return holder

    def _item_event(self, name: str, /, **fields: object) -> Json:
        item = self._items[-1]
        position = {"item_id": item["id"], "output_index": len(self._items) - 1}
        return self._event(name, **position, **({"content_index": 0} if "content" in item else {}), **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._sequence_numbers), **fields}


def _usage(generation: Generation) -> Json:
    usage = generation.usage()
    return {
        "input_tokens": usage.prompt,
        "output_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
