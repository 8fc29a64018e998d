"""Reads the parts of a request to the registry, and refuses those that are malformed."""

import asyncio
from typing import Any, TypeVar

from aiohttp import web
from pydantic import BaseModel, ValidationError

from compiler_service.api.bodies import Config, SchemaBody
from compiler_service.frontends.sources import may_be_yaml, read_content, read_source
from compiler_service.registry import names
from compiler_service.registry.errors import Code, RegistryError
from compiler_service.registry.queries import Visibility
from compiler_service.workers.pool import WorkerPool
from guiderail_shared.grammar.source import Source
from guiderail_shared.runtime.validation import describe, parse_json

SUBJECT = "/subjects/{subject:[^/]+}"
VERSION = SUBJECT + "/versions/{version}"
_Body = TypeVar("_Body", bound=BaseModel)
_SchemaBody = TypeVar("_SchemaBody", bound=SchemaBody)


def subject(request: web.Request) -> str:
    return names.subject_of(request.match_info["subject"])


def address(request: web.Request) -> tuple[str, str]:
    """Return the subject that the path names, and the selector of one of its versions."""
    return subject(request), names.selector_of(request.match_info["version"])


def flag(request: web.Request, name: str) -> bool:
    """Read a boolean query parameter, which is false if it is absent."""
    value = request.query.get(name, "false").lower()
    if value not in ("true", "false"):
        raise RegistryError(Code.BAD_REQUEST, f"{name} must be true or false")
    return value == "true"


def level(request: web.Request) -> str | None:
    """Return the compatibility level that a request's `level` parameter names, if it has one."""
    if "level" not in request.query:
        return None
    return _validated(Config, {"compatibility": request.query["level"]}, Code.INVALID_LEVEL).compatibility


def visibility(request: web.Request) -> Visibility:
    """Return which versions a request asks to see, by its `deleted` and `deletedOnly` parameters."""
    return "deleted" if flag(request, "deletedOnly") else "all" if flag(request, "deleted") else "live"


def page(request: web.Request, entries: list[Any]) -> list[Any]:
    """Cut a list to the request's `offset` and `limit`. A negative limit is no limit."""
    try:
        offset, limit = max(int(request.query.get("offset", 0)), 0), int(request.query.get("limit", -1))
    except ValueError:
        raise RegistryError(Code.BAD_REQUEST, "offset and limit must be integers") from None
    return entries[offset : None if limit < 0 else offset + limit]


async def body(request: web.Request, model: type[_Body], code: Code) -> _Body:
    """Parse a JSON body into the model. JSON that does not fit the model is refused with `code`."""
    try:
        fields = await asyncio.to_thread(parse_json, await request.read())
    except ValueError as error:
        advice = "; send a file as application/octet-stream" if issubclass(model, SchemaBody) else ""
        raise RegistryError(Code.BAD_REQUEST, f"the body is not valid JSON: {error}{advice}") from None
    return _validated(model, fields, code)


async def schema(request: web.Request, model: type[_SchemaBody], pool: WorkerPool) -> tuple[_SchemaBody, Source]:
    """Read a schema from a JSON body, or from a file as it was saved. YAML can be slow, so a worker reads it."""
    if request.content_type == "application/octet-stream" and request.headers.get("Content-Type"):
        given = _validated(model, {"schema": None, "schemaType": request.query.get("schemaType")}, Code.INVALID_SCHEMA)
        return given, await pool.call(read_source, await request.read(), given.schema_type or "JSON")
    given = await body(request, model, Code.INVALID_SCHEMA)
    content, schema_type = given.content, given.schema_type or "JSON"
    if schema_type == "JSON" and isinstance(content, str) and may_be_yaml(content):
        return given, await pool.call(read_content, content, schema_type)
    return given, await asyncio.to_thread(read_content, content, schema_type)


def _validated(model: type[_Body], fields: Any, code: Code) -> _Body:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise RegistryError(code, describe(error)[1]) from None
