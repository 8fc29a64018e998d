"""Serves the routes of Confluent Schema Registry."""

import uuid
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from compiler_service.api import params
from compiler_service.api.bodies import Config, Registration, SchemaBody
from compiler_service.api.params import SUBJECT, VERSION
from compiler_service.api.responses import MEDIA_TYPE, reply
from compiler_service.frontends.sources import KINDS
from compiler_service.registry.catalog import Catalog
from compiler_service.registry.change import Change, Content
from compiler_service.registry.errors import Code, RegistryError
from compiler_service.registry.names import LATEST, parse_id
from compiler_service.registry.queries import GLOBAL, Queries, StoredSchema
from compiler_service.registry.registrar import Registrar
from guiderail_shared.grammar.source import CompileOptions, Version
from guiderail_shared.http.openapi import Route

_SCHEMA_TYPES = {kind: name for name, kind in KINDS.items()}
_DELETED, _PERMANENT = {"deleted": "boolean"}, {"permanent": "boolean"}
_PAGE = {"offset": "integer", "limit": "integer"}
_LISTING = {**_DELETED, "deletedOnly": "boolean", **_PAGE}
_POSTED = {"normalize": "boolean", "schemaType": "string"}
_TESTING = {"verbose": "boolean", "level": "string"}


class ConfluentRoutes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._store, self._registrar = catalog, catalog.store, Registrar(catalog)

    def read_routes(self) -> Iterator[Route]:
        """Yield the routes that change nothing."""
        yield Route("GET", "/subjects", self._subjects, "List subjects", query={"subjectPrefix": "string", **_LISTING})
        yield Route("POST", SUBJECT, self._look_up, "Find the version with this schema", SchemaBody, _POSTED | _DELETED)
        yield Route("GET", f"{SUBJECT}/versions", self._numbers, "List a subject's versions", query=_LISTING)
        yield Route("GET", VERSION, self._version, "Get a version", query=_DELETED)
        yield Route("GET", f"{VERSION}/schema", self._raw, "Get only its schema", query=_DELETED)
        yield Route("GET", f"{VERSION}/referencedby", self._referrers, "List the ids that refer to it", query=_PAGE)
        yield Route("GET", "/schemas/types", self._types, "List the schema types")
        yield Route("GET", "/schemas/guids/{guid}", self._schema, "Get a schema by its GUID")
        yield Route("GET", "/schemas/ids/{id}", self._schema, "Get a schema by its id")
        yield Route("GET", "/schemas/ids/{id}/schema", self._raw, "Get only the schema")
        yield Route("GET", "/schemas/ids/{id}/subjects", self._users, "List the subjects that have it", query=_LISTING)
        yield Route("GET", "/schemas/ids/{id}/versions", self._uses, "List the versions that have it", query=_LISTING)
        for path in (f"/compatibility{SUBJECT}/versions", f"/compatibility{VERSION}"):
            yield Route("POST", path, self._test, "Test compatibility", SchemaBody, _POSTED | _TESTING)
        for path in ("/config", "/config/{subject:[^/]+}"):
            yield Route("GET", path, self._level, "Get the compatibility level", query={"defaultToGlobal": "boolean"})

    def write_routes(self) -> Iterator[Route]:
        """Yield the routes that change the registry."""
        yield Route("POST", f"{SUBJECT}/versions", self._register, "Register a version", Registration, _POSTED)
        yield Route("DELETE", SUBJECT, self._delete_subject, "Delete a subject", query=_PERMANENT)
        yield Route("DELETE", VERSION, self._delete_version, "Delete a version", query=_PERMANENT)
        for path in ("/config", "/config/{subject:[^/]+}"):
            yield Route("PUT", path, self._set_level, "Set the compatibility level", Config)
            yield Route("DELETE", path, self._unset_level, "Go back to the default level")

    async def _subjects(self, request: web.Request) -> web.Response:
        prefix = request.query.get("subjectPrefix", "").removeprefix(":*:")  # That is Confluent's "any context".
        subjects = await self._store.read(Queries.subjects, params.visibility(request))
        return reply(params.page(request, [name for name in subjects if name.startswith(prefix)]))

    async def _numbers(self, request: web.Request) -> web.Response:
        numbers = await self._store.read(Queries.numbers, params.subject(request), params.visibility(request))
        return reply(params.page(request, numbers))

    async def _register(self, request: web.Request) -> web.Response:
        subject = params.subject(request)
        body, source = await params.schema(request, Registration, self._catalog.pool)
        if any(number not in (None, 0, -1) for number in (body.id, body.version)) or body.metadata or body.rule_set:
            raise RegistryError(
                Code.NOT_PERMITTED, "a registration cannot give an id, a version, metadata or a ruleSet"
            )
        content = await self._registrar.resolve_references(source, body.references or ())
        version, doubts = await self._registrar.register(subject, content)
        stored = await self._store.read(Queries.schema, version.digest)
        return reply({**_describe(version, stored), "report": stored.report, "warnings": doubts})

    async def _look_up(self, request: web.Request) -> web.Response:
        subject, visibility = params.subject(request), params.visibility(request)
        await self._store.read(Queries.require, subject, visibility)
        digest = (await self._content(request)).digest
        if (version := await self._store.read(Queries.with_content, subject, digest, visibility)) is None:
            raise RegistryError(Code.NO_SCHEMA, f"subject '{subject}' has no version with this schema")
        return reply(_describe(version, await self._store.read(Queries.schema, digest)))

    async def _version(self, request: web.Request) -> web.Response:
        version = await self._addressed(request)
        return reply(_describe(version, await self._store.read(Queries.schema, version.digest)))

    async def _raw(self, request: web.Request) -> web.Response:
        source = (await self._stored(request)).source
        return web.Response(text=source.text, content_type=MEDIA_TYPE if source.kind == "json_schema" else "text/plain")

    async def _referrers(self, request: web.Request) -> web.Response:
        version = await self._addressed(request)
        referrers = await self._store.read(Queries.referrers, version.subject)
        return reply(
            params.page(request, sorted({one.schema_id for one in referrers if one.target == version.version}))
        )

    async def _types(self, _request: web.Request) -> web.Response:
        return reply(list(KINDS))

    async def _schema(self, request: web.Request) -> web.Response:
        return reply(_fields(await self._stored(request)))

    async def _users(self, request: web.Request) -> web.Response:
        subjects = dict.fromkeys(one.subject for one in await self._versions_with_schema(request))
        return reply(params.page(request, list(subjects)))

    async def _uses(self, request: web.Request) -> web.Response:
        uses = [{"subject": one.subject, "version": one.version} for one in await self._versions_with_schema(request)]
        return reply(params.page(request, uses))

    async def _delete_subject(self, request: web.Request) -> web.Response:
        permanently = params.flag(request, "permanent")
        return reply(await self._store.change(Change.delete_subject, params.subject(request), permanently))

    async def _delete_version(self, request: web.Request) -> web.Response:
        permanently = params.flag(request, "permanent")
        return reply(await self._store.change(Change.delete_version, *params.address(request), permanently))

    async def _test(self, request: web.Request) -> web.Response:
        subject, is_verbose = params.subject(request), params.flag(request, "verbose")
        level, previous = await self._store.read(Queries.baseline, subject, params.level(request))
        if "version" in request.match_info:
            is_first = params.address(request)[1] == LATEST and not await self._store.read(Queries.newest, subject, 1)
            previous = [] if is_first else [await self._addressed(request)]
        job = await self._catalog.job(await self._content(request), CompileOptions())
        await self._catalog.pool.run(job)  # What does not compile is an error, not an incompatibility.
        conflicts, witnesses, doubts = await self._registrar.assess(job, level, previous)
        details = {"messages": conflicts + doubts, "witnesses": witnesses} if is_verbose else {}
        return reply({"is_compatible": not conflicts, **details})

    async def _level(self, request: web.Request) -> web.Response:
        subject = _scope(request)
        if subject == GLOBAL or params.flag(request, "defaultToGlobal"):
            return reply({"compatibilityLevel": await self._store.read(Queries.level, subject)})
        return _own_level(subject, await self._store.read(Queries.setting, subject, "compatibility"))

    async def _set_level(self, request: web.Request) -> web.Response:
        level = (await params.body(request, Config, Code.INVALID_LEVEL)).compatibility
        await self._store.change(Change.configure, _scope(request), "compatibility", level)
        return reply({"compatibility": level})

    async def _unset_level(self, request: web.Request) -> web.Response:
        subject = _scope(request)
        before = await self._store.change(Change.configure, subject, "compatibility", None)
        if before is None and subject != GLOBAL:
            await self._store.read(Queries.require, subject)
        return _own_level(subject, before or ("NONE" if subject == GLOBAL else None))

    async def _content(self, request: web.Request) -> Content:
        """Read the schema in a request's body, and resolve its references."""
        body, source = await params.schema(request, SchemaBody, self._catalog.pool)
        return await self._registrar.resolve_references(source, body.references or ())

    async def _addressed(self, request: web.Request) -> Version:
        """Find the version that a request's path names."""
        return await self._store.read(Queries.version, *params.address(request), params.visibility(request))

    async def _versions_with_schema(self, request: web.Request) -> list[Version]:
        return await self._store.read(Queries.uses, (await self._stored(request)).digest, params.visibility(request))

    async def _stored(self, request: web.Request) -> StoredSchema:
        """Find the schema that a request's path names, by a version, an id or a GUID."""
        path = request.match_info
        if "version" in path:
            return await self._store.read(Queries.schema, (await self._addressed(request)).digest)
        try:
            name = parse_id(path["id"]) if "id" in path else uuid.UUID(path["guid"]).hex
        except ValueError:
            name = None
        if name is None:
            raise RegistryError(Code.NO_SCHEMA, f"schema '{path.get('id') or path['guid']}' not found")
        return await self._store.read(Queries.schema, name)


def _scope(request: web.Request) -> str:
    return params.subject(request) if "subject" in request.match_info else GLOBAL


def _own_level(subject: str, level: str | None) -> web.Response:
    if level is None:
        raise RegistryError(Code.NO_SETTING, f"subject '{subject}' has no compatibility level of its own")
    return reply({"compatibilityLevel": level})


def _describe(version: Version, stored: StoredSchema) -> dict[str, Any]:
    names = {"id": stored.id, "guid": str(uuid.UUID(stored.digest[:32]))}
    return {"subject": version.subject, "version": version.version, **names, **_fields(stored)}


def _fields(stored: StoredSchema) -> dict[str, Any]:
    references = [
        {"name": name, "subject": target.subject, "version": target.version}
        for name, target, is_declared in stored.references
        if is_declared
    ]
    fields = {"schemaType": _SCHEMA_TYPES[stored.source.kind], "schema": stored.source.text}
    return {**fields, "references": references} if references else fields
