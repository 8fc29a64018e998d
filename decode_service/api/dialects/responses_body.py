"""The body of OpenAI's `/v1/responses`, and the chat request that it amounts to."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from decode_service.frontend.constraints.stated import stated_in
from decode_service.frontend.errors import RequestError, unsupported
from decode_service.frontend.request.bodies import MAX_TOOLS, ChatBody, Conversation, ResponseFormat, check_is_text
from decode_service.frontend.request.parsing import Fields, Items, Json, fresh
from decode_service.frontend.request.tools import NOT_HOSTED, Name

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
# The type of tool that has each of these fields.
_TOOL_TYPE_OF_FIELD = {"parameters": "function", "format": "custom", "tools": "namespace"}


class Part(Fields):
    """One part of an item's content. Only text is supported."""

    type: Annotated[
        Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"], BeforeValidator(check_is_text)
    ]
    text: str


class Item(Fields):
    """One entry of `input`: a message, reasoning, a tool call or a call's output."""

    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
    ] = "message"
    role: Literal["developer", "system", "user", "assistant"] = "user"
    content: str | Items[Part] = ""
    summary: Items[Part] = fresh(list)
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
    """The format of a custom tool's input: free text, or a grammar."""

    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if any((value is None) == (self.type == "grammar") for value in (self.syntax, self.definition)):
            raise ValueError("a format has a syntax and a definition exactly if its type is 'grammar'")
        return self


class Member(Fields):
    """A tool that can be called, alone or in a namespace. Chat nests the same fields under the name of its type."""

    type: Annotated[Literal["function", "custom"], NOT_HOSTED]
    name: Name
    description: str = ""
    parameters: Json | None = None
    format: FlatFormat | None = None
    strict: Any = None  # Arguments always fit.

    @model_validator(mode="after")
    def _has_its_own_fields(self) -> Self:
        for name, kind in _TOOL_TYPE_OF_FIELD.items():
            if name in self.model_fields_set and self.type != kind:
                raise ValueError(f"only a {kind} tool has {name}")
        return self

    def as_chat_tool(self, namespace: str = "", namespace_description: str = "") -> Json:
        """Return the tool as a chat request states it."""
        description = "\n".join(filter(None, (namespace_description, self.description)))
        inner: Json = {
            "name": _qualified_name(namespace, self.name),
            "description": description,
            "parameters": self.parameters,
        }
        if self.format and self.format.type == "grammar":
            inner["format"] = {"type": "grammar", "grammar": self.format.model_dump(include={"syntax", "definition"})}
        return {"type": self.type, self.type: inner}


class FlatTool(Member):
    """One entry of `tools`: a function, a custom tool, or a namespace of those."""

    type: Annotated[Literal["function", "custom", "namespace"], NOT_HOSTED]  # type: ignore[assignment]
    tools: Items[Member] = fresh(list, max_length=MAX_TOOLS)

    def as_chat_tools(self) -> list[Json]:
        """Return the tools that it stands for, in chat's form. Only the first carries a namespace's description."""
        if self.type == "namespace":
            return [
                one.as_chat_tool(self.name, "" if index else self.description) for index, one in enumerate(self.tools)
            ]
        return [self.as_chat_tool()]


class FlatChoice(Fields):
    """A `tool_choice` that names a tool, a namespace, or a list of allowed tools."""

    type: Literal["function", "custom", "namespace", "allowed_tools"]
    name: str = ""
    namespace: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Json] = fresh(list, max_length=MAX_TOOLS)  # Whole definitions may stand here. Only their names count.


class Text(Fields):
    format: ResponseFormat | None = None


class Effort(Fields):
    effort: str | None = None


class ResponsesBody(Conversation):
    """The body of `/v1/responses`."""

    input: str | Items[Item]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    text: Text = Text()
    reasoning: Effort = Effort()
    tools: Items[FlatTool] = fresh(list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | FlatChoice = "auto"
    include: Items[str] = fresh(list)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = fresh(dict)
    n: Literal[1] = 1

    @property
    def namespaced_tools(self) -> dict[str, dict[str, str]]:
        """The `namespace` and `name` of each tool in a namespace, by the name that the model calls it by."""
        return {
            _qualified_name(tool.name, member.name): {"namespace": tool.name, "name": member.name}
            for tool in self.tools
            if tool.type == "namespace"
            for member in tool.tools
        }

    def as_chat(self, fields: Json) -> ChatBody:
        """Translate this body to the equivalent chat request. `fields` is the JSON that it was read from."""
        for name in _STATEFUL:
            if self.others.get(name):
                raise unsupported(name, "nothing is stored, so send the whole conversation as input")
        if sum(len(tool.tools) or 1 for tool in self.tools) > MAX_TOOLS:
            raise RequestError(f"a request may have at most {MAX_TOOLS} tools, with those in its namespaces", "tools")
        choice, text_format = self.tool_choice, self.text.format
        translated: Json = {
            "messages": messages_of(self.input, self.instructions),
            "max_completion_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "tools": [one for tool in self.tools for one in tool.as_chat_tools()],
            "tool_choice": choice if isinstance(choice, str) else self._chat_tool_choice(choice),
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in self.include,
            "truncate_prompt_tokens": self.truncation == "auto" and (self.truncate_prompt_tokens or -1),
        }
        if text_format and stated_in(text_format, "text.format"):
            if self.response_format:
                raise RequestError(
                    "a request takes one constraint, but this has text.format and response_format", "text"
                )
            translated["response_format"] = text_format
        shared = {name: value for name, value in fields.items() if name in Conversation.model_fields}
        return ChatBody.of(shared | {name: value for name, value in translated.items() if value})

    def _chat_tool_choice(self, choice: FlatChoice) -> Json:
        if choice.type in ("function", "custom"):
            return self._chosen_tools([choice])[0]
        if choice.type == "namespace":
            return {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "required", "tools": self._chosen_tools([choice])},
            }
        tools = [FlatChoice.of(tool, f"tool_choice.tools.{index}") for index, tool in enumerate(choice.tools)]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": self._chosen_tools(tools)}}

    def _chosen_tools(self, choices: list[FlatChoice]) -> list[Json]:
        """Resolve choices to tools. A bare name finds a member of a namespace, if no other tool has that name."""
        namespaced_tools, plain = self.namespaced_tools, {tool.name for tool in self.tools if tool.type != "namespace"}
        names: dict[str, None] = {}
        for choice in choices:
            key = "namespace" if choice.type == "namespace" else "name"
            found = [name for name, member in namespaced_tools.items() if member[key] == choice.name]
            if not found or (key == "name" and (choice.namespace or choice.name in plain or len(found) > 1)):
                found = [_qualified_name(choice.namespace, choice.name)]
            names |= dict.fromkeys(found)
        return [{"function": {"name": name}} for name in names]


def messages_of(items: str | Sequence[Item], instructions: str | None = None) -> list[Json]:
    """Convert an input to chat messages. An assistant's reasoning, text and calls merge into one turn."""
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in [Item(content=items)] if isinstance(items, str) else items:
        if item.type == "reasoning":
            if reasoning := text_of(item.content or item.summary):
                turn = _assistant_turn(messages, before=("content", "tool_calls"))
                turn["reasoning"] = "\n".join(filter(None, (turn.get("reasoning"), reasoning)))
        elif item.type == "message" and item.role == "assistant":
            _assistant_turn(messages, before=("content", "tool_calls"))["content"] = text_of(item.content)
        elif item.type == "message":
            messages.append({"role": item.role, "content": text_of(item.content)})
        elif item.type.endswith("_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output)})
        else:
            kind = "function" if item.type == "function_call" else "custom"
            called = {
                "name": _qualified_name(item.namespace, item.name),
                "arguments": item.arguments,
                "input": item.input,
            }
            _assistant_turn(messages).setdefault("tool_calls", []).append(
                {"id": item.call_id, "type": kind, kind: called}
            )
    if not messages:
        raise RequestError("input has no message", "input")
    return messages


def _assistant_turn(messages: list[Json], before: tuple[str, ...] = ()) -> Json:
    """Return the assistant message that an item joins, adding a new one if need be.

    `before` names the fields that must follow the item, so a message that has one of them already cannot take it.
    """
    if not messages or messages[-1]["role"] != "assistant" or any(name in messages[-1] for name in before):
        messages.append({"role": "assistant"})
    return messages[-1]


def _qualified_name(namespace: str, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def text_of(content: str | Sequence[Part]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
