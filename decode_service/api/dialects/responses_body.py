"""The body of OpenAI's `/v1/responses`, and the chat request that it amounts to."""

from typing import Literal

from pydantic import ConfigDict, Field

from decode_service.api.bodies import Body, ChatBody
from decode_service.api.errors import ApiError, unsupported
from decode_service.api.parsing import Fields, Items, Json

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")


class Part(Fields):
    type: Literal["input_text", "output_text", "text"]
    text: str


class Item(Fields):
    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
    ] = "message"
    role: Literal["developer", "system", "user", "assistant"] = "user"
    content: str | Items[Json] = ""
    output: str | Items[Json] = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    input: str = ""


class Flat(Fields):
    """A tool, a choice of tools or a format. Chat nests the same fields under the name of their type."""

    model_config = ConfigDict(extra="allow")

    type: Literal["text", "json_object", "json_schema", "grammar", "function", "custom", "allowed_tools"]

    def nested(self) -> Json:
        inner = dict(self.model_extra or {})
        if isinstance(inner.get("format"), dict):
            inner["format"] = Flat.of(inner["format"]).nested()
        if isinstance(tools := inner.get("tools"), list):
            inner["tools"] = [Flat.of(tool).nested() for tool in tools]
        return {"type": self.type, self.type: inner}


class Text(Fields):
    format: Flat | None = None


class Effort(Fields):
    effort: str | None = None


class ResponsesBody(Body):
    input: str | Items[Item]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: Text = Text()
    reasoning: Effort = Effort()
    tools: Items[Flat] = []
    tool_choice: Literal["none", "auto", "required"] | Flat = "auto"
    include: Items[str] = []
    top_logprobs: int = 0
    metadata: dict[str, str] = {}
    n: Literal[1] = 1

    def as_chat(self, fields: Json) -> ChatBody:
        """`fields` are those that it was read from."""
        for name in _STATEFUL:
            if self.others.get(name):
                raise unsupported(name, "nothing is stored, so send the whole conversation as input")
        choice, form = self.tool_choice, self.text.format
        translated = {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "tools": [tool.nested() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.nested(),
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
        }
        if form and (form.type != "text" or form.model_extra):
            if self.response_format:
                raise ApiError("a request takes one constraint, but this has text.format and response_format", "text")
            translated["response_format"] = form.nested() if form.type == "json_schema" else dict(form)
        return ChatBody.of(fields | {name: value for name, value in translated.items() if value})

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [Item(content=self.input)] if isinstance(self.input, str) else self.input:
            if item.type == "message":
                messages.append({"role": item.role, "content": _text(item.content)})
            elif item.type.endswith("_output"):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            elif item.type != "reasoning":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                kind = "function" if item.type == "function_call" else "custom"
                called = item.model_dump(include={"name", "arguments", "input"})
                messages[-1].setdefault("tool_calls", []).append({"id": item.call_id, "type": kind, kind: called})
        if not messages:
            raise ApiError("input has no message", "input")
        return messages


def _text(content: str | list[Json]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(Part.of(part).text for part in content)
