"""Turns a JSON Schema, as a request gives it, into a source for the compiler."""

import json
from typing import Any

from decode_service.frontend.errors import RequestError
from decode_service.frontend.request.parsing import Json
from guiderail_shared.grammar.source import DATA_KEYWORDS, NAMED_SCHEMAS, REGISTRY_SCHEME, Source, escape_surrogates
from guiderail_shared.runtime.validation import parse_json

_NULL_IS_A_VALUE = ("const", "default")


def parsed(param: str, value: Any) -> Any:
    """Return the value of a field that takes JSON, parsing it if it was given as text."""
    try:
        return parse_json(value) if isinstance(value, str) else value
    except ValueError as error:
        raise RequestError(f"the text in {param} is not valid JSON: {error}", param) from None


def schema_source(param: str, schema: Any) -> Source | str:
    """Return a schema's source, or its reference if it is only a `$ref` to the registry. Null keywords are dropped."""
    try:
        source = Source.of_schema(schema)
        if ":null" in source.text:
            _drop_nulls(schema := json.loads(source.text))
            source = Source.of_schema(schema)
    except RecursionError:
        raise RequestError(f"the schema in {param} is past the limit on nesting", param) from None
    match schema:
        case {"$ref": str(target), **rest} if not rest and target.startswith(REGISTRY_SCHEME) and "#" not in target:
            return escape_surrogates(target).removeprefix(REGISTRY_SCHEME)
    return source


def object_source(param: str, schema: Any) -> Source | str | None:
    """Return the source of a schema, narrowed to objects. Return None if its `type` rules them out."""
    if not isinstance(schema, dict):
        return schema_source(param, {"type": "object"} if schema is True else schema)
    kinds = schema.get("type") or "object"
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        return None
    return schema_source(param, {"type": "object", **schema} | {"type": "object"})


def _drop_nulls(schema: Any) -> None:
    """Delete null keywords in place. A lone `"type": null` is left to be refused: it likely meant "null", not any."""
    pending = [schema]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict) and value != {"type": None}:
            pending += _without_nulls(value)


def _without_nulls(schema: Json) -> list[Any]:
    """Delete one schema's null keywords, and return the values that may hold further schemas."""
    inner: list[Any] = []
    for keyword, value in list(schema.items()):
        if value is None and keyword not in _NULL_IS_A_VALUE:
            del schema[keyword]
        elif keyword in NAMED_SCHEMAS and isinstance(value, dict):
            inner += value.values()
        elif keyword not in DATA_KEYWORDS:
            inner.append(value)
    return inner
