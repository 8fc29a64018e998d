"""The body of OpenAI's `/v1/responses`, and the chat request that it amounts to."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from decode_service.frontend.constraints.stated import stated_in
from decode_service.frontend.errors import RequestError, unsupported
from decode_service.frontend.request.bodies import MAX_TOOLS, ChatBody, Conversation, ResponseFormat, check_is_text
from decode_service.frontend.request.parsing import Fields, Items, Json
from decode_service.frontend.request.tools import NOT_HOSTED, Name

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
# The type of tool that has each of these fields.
_ONLY_OF = {"parameters": "function", "format": "custom", "tools": "namespace"}


class Part(Fields):
    type: Annotated[
        Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"], BeforeValidator(check_is_text)
    ]
    text: str


class Item(Fields):
    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
    ] = "message"
    role: Literal["developer", "system", "user", "assistant"] = "user"
    content: str | Items[Part] = ""
    summary: Items[Part] = []
    output: str | Items[Part] = ""
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    input: str = ""

    @property
    def is_history(self) -> bool:
        return self.type != "message" or self.role == "assistant"


class FlatFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if any((value is None) == (self.type == "grammar") for value in (self.syntax, self.definition)):
            raise ValueError("a format has a syntax and a definition exactly if its type is 'grammar'")
        return self


class Member(Fields):
    """A tool that can be called. Chat nests the same fields under the name of its type."""

    type: Annotated[Literal["function", "custom"], NOT_HOSTED]
    name: Name
    description: str = ""
    parameters: Json | None = None
    format: FlatFormat | None = None
    strict: Any = None  # Arguments always fit.

    @model_validator(mode="after")
    def _has_its_own_fields(self) -> Self:
        for name, kind in _ONLY_OF.items():
            if name in self.model_fields_set and self.type != kind:
                raise ValueError(f"only a {kind} tool has {name}")
        return self

    def nested(self, namespace: str = "", about: str = "") -> Json:
        """The tool as chat states it. `about` describes its namespace."""
        description = "\n".join(filter(None, (about, self.description)))
        inner: Json = {"name": _joined(namespace, self.name), "description": description, "parameters": self.parameters}
        if self.format and self.format.type == "grammar":
            inner["format"] = {"type": "grammar", "grammar": self.format.model_dump(include={"syntax", "definition"})}
        return {"type": self.type, self.type: inner}


class FlatTool(Member):
    type: Annotated[Literal["function", "custom", "namespace"], NOT_HOSTED]  # type: ignore[assignment]
    tools: Items[Member] = Field([], max_length=MAX_TOOLS)

    def offered(self) -> list[Json]:
        """The tools that it stands for, as chat states them. A namespace is described once, with its first."""
        if self.type == "namespace":
            return [one.nested(self.name, "" if index else self.description) for index, one in enumerate(self.tools)]
        return [self.nested()]


class FlatChoice(Fields):
    type: Literal["function", "custom", "namespace", "allowed_tools"]
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Json] = Field([], max_length=MAX_TOOLS)  # Whole definitions may stand here. Only their names count.


class Text(Fields):
    format: ResponseFormat | None = None


class Effort(Fields):
    effort: str | None = None


class ResponsesBody(Conversation):
    input: str | Items[Item]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: Text = Text()
    reasoning: Effort = Effort()
    tools: Items[FlatTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | FlatChoice = "auto"
    include: Items[str] = []
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = {}
    n: Literal[1] = 1

    @property
    def members(self) -> dict[str, dict[str, str]]:
        """The `namespace` and `name` of each tool in a namespace, by the name that the model calls it by."""
        return {
            _joined(tool.name, member.name): {"namespace": tool.name, "name": member.name}
            for tool in self.tools
            if tool.type == "namespace"
            for member in tool.tools
        }

    def as_chat(self, fields: Json) -> ChatBody:
        """`fields` are those that it was read from."""
        for name in _STATEFUL:
            if self.others.get(name):
                raise unsupported(name, "nothing is stored, so send the whole conversation as input")
        if sum(len(tool.tools) or 1 for tool in self.tools) > MAX_TOOLS:
            raise RequestError(f"a request may have at most {MAX_TOOLS} tools, with those in its namespaces", "tools")
        choice, form = self.tool_choice, self.text.format
        translated: Json = {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "tools": [one for tool in self.tools for one in tool.offered()],
            "tool_choice": choice if isinstance(choice, str) else self._choice(choice),
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            "truncate_prompt_tokens": self.truncation == "auto" and (self.truncate_prompt_tokens or -1),
        }
        if form and stated_in(form, "text.format"):
            if self.response_format:
                raise RequestError(
                    "a request takes one constraint, but this has text.format and response_format", "text"
                )
            translated["response_format"] = form
        shared = {name: value for name, value in fields.items() if name in Conversation.model_fields}
        return ChatBody.of(shared | {name: value for name, value in translated.items() if value})

    def _choice(self, choice: FlatChoice) -> Json:
        if choice.type in ("function", "custom"):
            return self._chosen([choice])[0]
        if choice.type == "namespace":
            return {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": self._chosen([choice])}}
        tools = [FlatChoice.of(tool, f"tool_choice.tools.{index}") for index, tool in enumerate(choice.tools)]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": self._chosen(tools)}}

    def _chosen(self, choices: list[FlatChoice]) -> list[Json]:
        """The tools that these name. A name alone finds a member of a namespace, if no other tool has it."""
        members, plain = self.members, {tool.name for tool in self.tools if tool.type != "namespace"}
        names: dict[str, None] = {}
        for choice in choices:
            key = "namespace" if choice.type == "namespace" else "name"
            found = [name for name, member in members.items() if member[key] == choice.name]
            if not found or (key == "name" and (choice.namespace or choice.name in plain or len(found) > 1)):
                found = [_joined(choice.namespace, choice.name)]
            names |= dict.fromkeys(found)
        return [{"function": {"name": name}} for name in names]

    def _messages(self) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [Item(content=self.input)] if isinstance(self.input, str) else self.input:
            if item.type == "reasoning":
                if thought := _text(item.content or item.summary):
                    turn = _turn(messages, before=("content", "tool_calls"))
                    turn["reasoning"] = "\n".join(filter(None, (turn.get("reasoning"), thought)))
            elif item.type == "message" and item.role == "assistant":
                _turn(messages, before=("content", "tool_calls"))["content"] = _text(item.content)
            elif item.type == "message":
                messages.append({"role": item.role, "content": _text(item.content)})
            elif item.type.endswith("_output"):
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _text(item.output)})
            else:
                kind = "function" if item.type == "function_call" else "custom"
                called = {"name": _joined(item.namespace, item.name), "arguments": item.arguments, "input": item.input}
                _turn(messages).setdefault("tool_calls", []).append({"id": item.call_id, "type": kind, kind: called})
        if not messages:
            raise RequestError("input has no message", "input")
        return messages


def _turn(messages: list[Json], before: tuple[str, ...] = ()) -> Json:
    """The assistant's message that an item joins. A new one begins if the last has what the item comes `before`."""
    if not messages or messages[-1]["role"] != "assistant" or any(name in messages[-1] for name in before):
        messages.append({"role": "assistant"})
    return messages[-1]


def _joined(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _text(content: str | list[Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
