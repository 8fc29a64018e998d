"""Tools and their calls, as a chat request states them."""

import json
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from decode_service.frontend.request.parsing import Fields, Items

NAME = r"[A-Za-z0-9_.:/-]"
Name = Annotated[str, Field(pattern=f"^{NAME}+$", max_length=128)]


def _check_is_not_hosted(kind: Any) -> Any:
    if isinstance(kind, str) and kind not in ("function", "custom", "namespace"):
        advice = "this server hosts no tools, so offer it as a 'function' or 'custom' tool that the client runs"
        raise ValueError(f"tools of type {kind[:40]!r} are not supported: {advice}")
    return kind


def _check_is_no_namespace(kind: Any) -> Any:
    if kind == "namespace":
        raise ValueError("tools of type 'namespace' are supported on /v1/responses only")
    return _check_is_not_hosted(kind)


NOT_HOSTED = BeforeValidator(_check_is_not_hosted)


class Function(Fields):
    """A tool whose arguments fit a JSON Schema."""

    name: Name
    description: str = ""
    strict: Any = None  # Arguments always fit.
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}


class InputGrammar(Fields):
    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    grammar: InputGrammar | None = None

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if (self.type == "grammar") != bool(self.grammar):
            raise ValueError("a format has a grammar exactly if its type is 'grammar'")
        return self


class Custom(Fields):
    """A tool whose input is one string, which a grammar may constrain."""

    name: Name
    description: str = ""
    format: InputFormat = InputFormat()


class _Typed(Fields):
    """OpenAI's way to write a union: `type` names the field that holds the rest."""

    type: str

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if getattr(self, self.type) is None:
            found = f", but it has {', '.join(self.others)[:200]}" if self.others else ""
            raise ValueError(f"its type is '{self.type}', so it needs a field of that name{found}")
        return self


class Tool(_Typed):
    type: Annotated[Literal["function", "custom"], BeforeValidator(_check_is_no_namespace)] = "function"
    function: Function | None = None
    custom: Custom | None = None

    @property
    def content(self) -> Function | Custom:
        content: Function | Custom = getattr(self, self.type)
        return content


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class ToolChoice(Tool):
    """A `tool_choice` that names one tool, or a list of allowed tools."""

    type: Literal["function", "custom", "allowed_tools"] = "function"  # type: ignore[assignment]
    allowed_tools: AllowedTools | None = None


class ToolPolicy(NamedTuple):
    """The calls that a reply may or must make, by `tool_choice` and `parallel_tool_calls`."""

    names: tuple[str, ...]
    is_required: bool
    is_parallel: bool
    is_named: bool = False  # Whether `tool_choice` names the one tool to call.


class Called(Fields):
    """The name of a tool that was called, with its arguments or its input."""

    name: str
    arguments: str | dict[str, Any] = "{}"
    input: str = ""


class PastCall(_Typed):
    """A tool call in an earlier message of the assistant."""

    type: Literal["function", "custom"] = "function"
    id: str = ""
    function: Called | None = None
    custom: Called | None = None

    def as_function(self) -> dict[str, Any]:
        """Return the call as chat templates take it: as a function, with its arguments parsed if they are JSON."""
        called: Called = getattr(self, self.type)
        arguments = {"input": called.input} if self.type == "custom" else called.arguments or {}
        try:
            return {
                "name": called.name,
                "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments,
            }
        except (ValueError, RecursionError):
            return {"name": called.name, "arguments": arguments}
