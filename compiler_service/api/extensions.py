"""Serves the routes that Confluent has no counterpart for: labels, reports, budgets, checks and decoders."""

import json
from collections.abc import Iterator
from functools import partial

from aiohttp import web
from sqlalchemy.exc import SQLAlchemyError

from compiler_service.analysis.inspection import inspect
from compiler_service.api import params
from compiler_service.api.bodies import Check, Labelling, SchemaBody, SchemaCheck
from compiler_service.api.params import SUBJECT, VERSION
from compiler_service.api.responses import reply
from compiler_service.registry import roster
from compiler_service.registry.budget import Budget
from compiler_service.registry.catalog import Catalog
from compiler_service.registry.change import Change, Content
from compiler_service.registry.diffs import Side, diff
from compiler_service.registry.errors import Code
from compiler_service.registry.names import label_of, selector_of
from compiler_service.registry.queries import Queries
from compiler_service.registry.registrar import Registrar
from guiderail_shared.grammar.source import CompileOptions, Version
from guiderail_shared.http.access import may_write
from guiderail_shared.http.openapi import Route
from guiderail_shared.http.serving import release

_LABEL, _BUDGET = SUBJECT + "/labels/{label}", SUBJECT + "/budget"
_TYPED = {"schemaType": "string"}


class ExtensionRoutes:
    def __init__(self, catalog: Catalog, inference_url: str | None) -> None:
        self._catalog, self._store = catalog, catalog.store
        self._info = {"inference_url": inference_url, "version": release()}

    def read_routes(self) -> Iterator[Route]:
        """Yield the routes that change nothing."""
        yield Route("GET", f"{SUBJECT}/labels", self._labels, "List a subject's labels")
        yield Route("GET", _BUDGET, self._budget, "Get a subject's width budget")
        yield Route("GET", f"{VERSION}/report", self._report, "Get a version's width report")
        yield Route("GET", f"{VERSION}/diff", self._diff, "Compare it with another version", query={"from": "string"})
        yield Route("POST", f"{VERSION}/diff", self._diff_schema, "Compare a schema with it", SchemaBody, _TYPED)
        yield Route("GET", f"{VERSION}/decoders", self._decoders, "Say which decoders hold a version")
        yield Route("POST", f"{VERSION}/check", self._check_version, "Match a text, and draw samples", Check)
        yield Route("POST", "/check", self._check_schema, "The same for a schema that is not stored", SchemaCheck)
        yield Route("GET", "/decoders", self._decoders, "List the connected decoders")
        yield Route("GET", "/info", self._about, "Say where a decoder is, and which release this is")
        yield Route("GET", "/health", self._health, "Say whether the database answers")

    def write_routes(self) -> Iterator[Route]:
        """Yield the routes that change the registry."""
        yield Route("PUT", _LABEL, self._move_label, "Put a label on a version", Labelling)
        yield Route("DELETE", _LABEL, self._remove_label, "Remove a label")
        yield Route("PUT", _BUDGET, self._set_budget, "Set a subject's width budget", Budget)
        yield Route("DELETE", _BUDGET, self._unset_budget, "Remove a subject's width budget")

    async def _health(self, _request: web.Request) -> web.Response:
        try:
            await self._store.read(Queries.sequence)
        except SQLAlchemyError:
            raise web.HTTPServiceUnavailable(text="the registry's database does not answer") from None
        return web.Response()

    async def _about(self, request: web.Request) -> web.Response:
        return reply({**self._info, "may_write": may_write(request)})

    async def _labels(self, request: web.Request) -> web.Response:
        await self._store.read(Queries.require, subject := params.subject(request))
        return reply(await self._store.read(Queries.labels, subject))

    async def _move_label(self, request: web.Request) -> web.Response:
        subject, label = params.subject(request), label_of(request.match_info["label"])
        selector = selector_of(str((await params.body(request, Labelling, Code.INVALID_VERSION)).version))
        number = await self._store.change(Change.move_label, subject, label, selector)
        return reply({"subject": subject, "label": label, "version": number})

    async def _remove_label(self, request: web.Request) -> web.Response:
        subject, label = params.subject(request), label_of(request.match_info["label"])
        number = await self._store.change(Change.remove_label, subject, label)
        return reply({"subject": subject, "label": label, "version": number})

    async def _budget(self, request: web.Request) -> web.Response:
        budget = await self._store.read(Queries.setting, params.subject(request), "budget")
        return reply(json.loads(budget or "{}"))

    async def _set_budget(self, request: web.Request) -> web.Response:
        budget = (await params.body(request, Budget, Code.BAD_REQUEST)).model_dump(exclude_none=True)
        await self._store.change(Change.configure, params.subject(request), "budget", json.dumps(budget))
        return reply(budget)

    async def _unset_budget(self, request: web.Request) -> web.Response:
        before = await self._store.change(Change.configure, params.subject(request), "budget", None)
        return reply(json.loads(before or "{}"))

    async def _report(self, request: web.Request) -> web.Response:
        return reply((await self._store.read(Queries.schema, (await self._addressed(request)).digest)).report)

    async def _diff(self, request: web.Request) -> web.Response:
        new = await self._addressed(request)
        old = await self._store.read(Queries.version, new.subject, selector_of(request.query.get("from", "")))
        lines = await self._changes(old, await self._catalog.content(new), new.reference)
        return reply({"from": old.version, "to": new.version, "diff": lines})

    async def _diff_schema(self, request: web.Request) -> web.Response:
        old = await self._addressed(request)
        body, source = await params.schema(request, SchemaBody, self._catalog.pool)
        new = await Registrar(self._catalog).resolve_references(source, body.references or ())
        return reply({"from": old.version, "diff": await self._changes(old, new, "the new schema")})

    async def _changes(self, old: Version, new: Content, new_name: str) -> list[str]:
        sides = _side(old.reference, await self._catalog.content(old)), _side(new_name, new)
        return await self._catalog.pool.call(diff, *sides)

    async def _decoders(self, request: web.Request) -> web.Response:
        digest = (await self._addressed(request)).digest if "version" in request.match_info else None
        return reply(await self._store.query(partial(roster.listing, digest=digest)))

    async def _check_version(self, request: web.Request) -> web.Response:
        content = await self._catalog.content(await self._addressed(request))
        return await self._check(content, await params.body(request, Check, Code.BAD_REQUEST))

    async def _check_schema(self, request: web.Request) -> web.Response:
        body, source = await params.schema(request, SchemaCheck, self._catalog.pool)
        content = await Registrar(self._catalog).resolve_references(source, body.references or (), is_fixed=False)
        return await self._check(content, body)

    async def _check(self, content: Content, check: Check) -> web.Response:
        job = await self._catalog.job(content, CompileOptions())
        work = partial(inspect, text=check.text, samples=check.samples, seed=check.seed, references=job.references)
        return reply(await self._catalog.pool.call(work, job.source, check.style()))

    async def _addressed(self, request: web.Request) -> Version:
        """Find the live version that a request's path names."""
        return await self._store.read(Queries.version, *params.address(request))


def _side(name: str, content: Content) -> Side:
    return Side(name, content.source, {one.name: one.target.reference for one in content.references if one.is_declared})
