"""Builds the clients' requests and parses their replies. It does no network I/O, so both clients share it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar, cast
from urllib.parse import quote

from guiderail.http import Json

_SCHEMA_TYPES = {".lark": "LARK", ".guidance": "GUIDANCE", ".gbnf": "GBNF", ".ebnf": "GBNF", ".regex": "REGEX"}


class PydanticModel(Protocol):
    """What the clients need of a pydantic model, without importing pydantic."""

    @classmethod
    def model_json_schema(cls) -> Json: ...

    @classmethod
    def model_validate_json(cls, text: str, /) -> Self: ...


T = TypeVar("T")
Prompt = str | Sequence[Mapping[str, Any]]
Schema = type[PydanticModel] | Mapping[str, Any]
Source = Schema | str | PathLike[str]


class Version(NamedTuple):
    """A registered version of a subject."""

    subject: str
    version: int
    id: int

    @property
    def reference(self) -> str:
        """Its name as `registry=` takes it, such as `ticket/3`."""
        return f"{self.subject}/{self.version}"


class Field(NamedTuple):
    """A complete value inside a streamed reply, and its JSON Pointer."""

    pointer: str
    value: Any
    is_closed: bool  # Whether the budget cut it short or supplied it.


@dataclass(frozen=True)
class Reply(Generic[T]):
    """A generated reply: its text, and its parsed `value`. `details` is the choice's `guiderail` object."""

    text: str
    finish_reason: str
    usage: Json
    details: Json
    _schema: Schema | None = field(repr=False)

    @property
    def overruled_fields(self) -> list[dict[str, str]]:
        """A `field` and a `keyword` for each value that the schema ended or bent. It is valid, but may be wrong."""
        return self.details.get("overruled_fields") or []

    @property
    def confidence(self) -> dict[str, float]:
        """With `field_confidence=True`, a number from 0 to 1 for each value, by its pointer. It is not calibrated."""
        return dict(self.details.get("confidence", {}))

    @cached_property
    def value(self) -> T:
        """The text, parsed as the schema asks.

        A pydantic model raises here if a relaxed field breaks its constraints.
        """
        schema, text = self._schema, self.text[: self.details.get("structure_end")]
        parse: Any = str if schema is None else schema.model_validate_json if isinstance(schema, type) else json.loads
        return cast(T, parse(text))


def as_json_schema(schema: Schema | str) -> Any:
    return schema.model_json_schema() if isinstance(schema, type) else schema


def schema_type(path: Path) -> str:
    """Return the registry's `schemaType` for a file, by its suffix."""
    return _SCHEMA_TYPES.get(path.suffix.lower(), "JSON")


def subject_url(registry_url: str, subject: str) -> str:
    return f"{registry_url.rstrip('/')}/subjects/{quote(subject, safe='')}"


def registration(source: Source, kind: str | None = None) -> Json:
    """Build the arguments of the HTTP call that registers a source. A file goes as it is, for the registry to read."""
    if not isinstance(source, str | PathLike):
        return {"json": {"schema": as_json_schema(source)}}
    headers, path = {"Content-Type": "application/octet-stream"}, Path(source)
    return {"content": path.read_bytes(), "params": {"schemaType": kind or schema_type(path)}, "headers": headers}


def version_of(body: Json) -> Version:
    return Version(body["subject"], body["version"], body["id"])


def messages_of(prompt: Prompt) -> Sequence[Mapping[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def chat_request(prompt: Prompt, schema: Schema | None, registry: str | None, fields: Json) -> Json:
    messages = messages_of(prompt)
    constraint = {"registry": registry} if registry else {} if schema is None else {"json": as_json_schema(schema)}
    return {"messages": messages, **fields, "structured_outputs": (fields.get("structured_outputs") or {}) | constraint}


def with_field_stream(body: Json) -> Json:
    """Make a request stream its reply, with an event for each complete field."""
    return body | {"stream": True, "stream_options": {"include_fields": True}}


def reply_of(body: Json, schema: Schema | None) -> Reply[Any]:
    choice = body["choices"][0]
    return Reply(
        choice["message"]["content"] or "", choice["finish_reason"], body["usage"], choice["guiderail"], schema
    )


def fields_of(chunk: Json) -> Iterator[Field]:
    for choice in chunk["choices"]:
        yield from (Field(*map(one.get, Field._fields)) for one in choice.get("guiderail", {}).get("fields", ()))
