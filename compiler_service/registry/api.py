"""The registry's HTTP routes, in the shapes of Confluent Schema Registry."""

import asyncio
import logging
from typing import Any, Literal

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, Field, ValidationError

from compiler_service.errors import GrammarError
from compiler_service.registry.catalog import Catalog, parse_id
from compiler_service.registry.store import NotFoundError, StoredSchema
from shared.plan import Kind, Source, Version, escape_surrogates
from shared.serving import MAX_BODY
from shared.validation import describe, parse_json

_KINDS: dict[str, Kind] = {"JSON": "json_schema", "REGEX": "regex", "LARK": "lark", "GBNF": "gbnf"}
_SCHEMA_TYPES = {kind: name for name, kind in _KINDS.items()}
_NOT_FOUND = {"subject": 40401, "version": 40402, "schema": 40403}
_INVALID_SCHEMA, _INVALID_VERSION, _INVALID_SUBJECT = 42201, 42202, 42208
_MEDIA_TYPE = "application/vnd.schemaregistry.v1+json"
_log = logging.getLogger(__name__)


class RegistryError(Exception):
    """The first three digits of the code are the HTTP status."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class Registration(BaseModel):
    content: Any = Field(alias="schema")
    schema_type: Literal["JSON", "REGEX", "LARK", "GBNF"] | None = Field(None, alias="schemaType")
    references: list[Any] | None = None

    def source(self) -> Source:
        kind = _KINDS[self.schema_type or "JSON"]
        if self.references:
            raise GrammarError("""'references' is not supported; write {"$ref": "registry:SUBJECT/NUMBER"} instead""")
        if kind != "json_schema":
            if not isinstance(self.content, str):
                raise GrammarError(f"a schema of type {self.schema_type} must be a string")
            return Source(kind=kind, text=escape_surrogates(self.content))
        try:
            return Source.of_schema(parse_json(self.content) if isinstance(self.content, str) else self.content)
        except ValueError as error:
            raise GrammarError(f"the schema is not valid JSON: {error}") from None


class RegistryApi:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._store = catalog.store

    def application(self) -> web.Application:
        app = web.Application(middlewares=[_errors], client_max_size=MAX_BODY)
        app.add_routes(
            [
                web.get("/health", self._health),
                web.get("/subjects", self._subjects),
                web.get("/subjects/{subject}/versions", self._versions),
                web.post("/subjects/{subject}/versions", self._register),
                web.get("/subjects/{subject}/versions/{version}", self._version),
                web.get("/subjects/{subject}/versions/{version}/schema", self._bare_schema),
                web.get("/schemas/ids/{id}", self._schema_by_id),
            ]
        )
        return app

    async def _health(self, _request: web.Request) -> web.Response:
        await asyncio.to_thread(self._store.snapshot, "")  # Any query shows that the database answers.
        return web.Response()

    async def _subjects(self, _request: web.Request) -> web.Response:
        return _reply(await asyncio.to_thread(self._store.subjects))

    async def _versions(self, request: web.Request) -> web.Response:
        return _reply(await asyncio.to_thread(self._store.version_numbers, request.match_info["subject"]))

    async def _register(self, request: web.Request) -> web.Response:
        subject = request.match_info["subject"]
        if len(subject) > 255 or not subject.isprintable() or "#" in subject:
            raise RegistryError(_INVALID_SUBJECT, "a subject is at most 255 printable characters, and has no '#'")
        try:
            source = Registration.model_validate(parse_json(await request.read())).source()
        except ValidationError as error:
            raise RegistryError(_INVALID_SCHEMA, describe(error)[1]) from None
        except GrammarError:
            raise
        except ValueError as error:
            raise RegistryError(400, f"the body is not valid JSON: {error}") from None
        try:
            # A client that hangs up must not leave a version half announced.
            version, report = await asyncio.shield(self._catalog.register(subject, source))
        except NotFoundError as error:
            raise GrammarError(f"a reference cannot be resolved: {error}") from None
        return _reply({**await self._describe(version), "report": report})

    async def _version(self, request: web.Request) -> web.Response:
        return _reply(await self._describe(await self._addressed(request)))

    async def _bare_schema(self, request: web.Request) -> web.Response:
        source = (await self._schema(await self._addressed(request))).source
        return web.Response(
            text=source.text, content_type=_MEDIA_TYPE if source.kind == "json_schema" else "text/plain"
        )

    async def _schema_by_id(self, request: web.Request) -> web.Response:
        if (schema_id := parse_id(request.match_info["id"])) is None:
            raise NotFoundError("schema", request.match_info["id"])
        return _reply(_fields((await asyncio.to_thread(self._store.schema, schema_id)).source))

    async def _addressed(self, request: web.Request) -> Version:
        text = request.match_info["version"]
        number = parse_id(text)
        if number is None and text not in ("latest", "-1"):
            raise RegistryError(_INVALID_VERSION, f"the version '{text}' is neither a positive integer nor 'latest'")
        return await asyncio.to_thread(self._store.version, request.match_info["subject"], number)

    async def _schema(self, version: Version) -> StoredSchema:
        return await asyncio.to_thread(self._store.schema, version.digest)

    async def _describe(self, version: Version) -> dict[str, Any]:
        schema = await self._schema(version)
        return {"subject": version.subject, "version": version.version, "id": schema.id, **_fields(schema.source)}


def _fields(source: Source) -> dict[str, str]:
    return {"schemaType": _SCHEMA_TYPES[source.kind], "schema": source.text}


def _reply(body: object, status: int = 200) -> web.Response:
    return web.json_response(body, status=status, content_type=_MEDIA_TYPE)


@web.middleware
async def _errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RegistryError as error:
        code, message = error.code, str(error)
    except GrammarError as error:
        code, message = _INVALID_SCHEMA, str(error)
    except NotFoundError as error:
        code, message = _NOT_FOUND[error.what], str(error)
    except web.HTTPError as error:
        code, message = error.status, error.text or error.reason
    except Exception:
        _log.exception("%s %s failed", request.method, request.path)
        code, message = 50001, "the registry failed; its log has the cause"
    return _reply({"error_code": code, "message": message}, int(str(code)[:3]))
