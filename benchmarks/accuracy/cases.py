"""What the accuracy benchmark asks, and how it reads a reply."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jsonschema

Json = dict[str, Any]

_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)


class Score(NamedTuple):
    """The counts behind an F1. A case that is simply right or wrong gives one and wants one."""

    right: int
    given: int = 1
    wanted: int = 1


class Case(NamedTuple):
    """One labelled prompt, with a `schema` or else `tools`. The value of a call is `{"name", "arguments"}`."""

    task: str
    id: str
    messages: list[Json]
    score: Callable[[Any], Score]
    schema: Json | None = None
    tools: tuple[Json, ...] = ()
    stated: tuple[str, ...] = ()  # If a free reply has these texts, in prose or not, it has the answer.

    def body(self) -> Json:
        body = {"messages": self.messages, "temperature": 0, "max_tokens": 200}
        if self.tools:
            tools = [{"type": "function", "function": tool} for tool in self.tools]
            return {**body, "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        if self.schema == {"type": "object"}:
            return {**body, "response_format": {"type": "json_object"}}
        return {**body, "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": self.schema}}}

    def is_valid(self, text: str) -> bool:
        """Whether a free reply is, as it stands, what the constraint asks for."""
        tagged = _TAGGED_CALL.fullmatch(text)
        try:
            value = json.loads(tagged[1] if self.tools and tagged else text)
        except ValueError:
            return False
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": tool["name"]}, "arguments": tool["parameters"]},
                "required": ["name", "arguments"],
            }
            for tool in self.tools
        ]
        return jsonschema.Draft202012Validator(self.schema or {"anyOf": calls}).is_valid(value)


def first_json(text: str) -> Any:
    """The first object or array in a text, whatever prose or fences surround it."""
    for opening in re.finditer(r"[{\[]", text):
        with suppress(ValueError):
            return json.JSONDecoder().raw_decode(text, opening.start())[0]
    return None


def plain(value: Any) -> Any:
    """A value without what no scorer should count: the case, spaces and punctuation of its strings."""
    if isinstance(value, str):
        return re.sub(r"[\s,./_*^'-]", "", value).casefold()
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value
