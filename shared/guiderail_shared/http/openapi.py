"""Makes a service's routes and its OpenAPI document from one table, so that the two cannot differ."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from guiderail_shared.http.serving import release

_PLACEHOLDER = re.compile(r"{(\w+)[^}]*}")


class Route(NamedTuple):
    method: str
    path: str
    handler: Handler
    summary: str
    body: type[BaseModel] | None = None
    query: Mapping[str, str] = {}  # The JSON type of each parameter.


def add_routes(app: web.Application, title: str, routes: Sequence[Route], error: type[BaseModel]) -> None:
    """Add the routes, and serve their document at `/openapi.json`.

    `error` is the body of every reply that is not a success.
    """
    document = _document(title, routes, error)

    async def serve(_request: web.Request) -> web.Response:
        return web.json_response(document)

    app.add_routes([web.route(*route[:3]) for route in routes] + [web.get("/openapi.json", serve)])


def _document(title: str, routes: Sequence[Route], error: type[BaseModel]) -> dict[str, Any]:
    models = dict.fromkeys([error, *(route.body for route in routes if route.body)])
    references, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )

    def content(model: type[BaseModel]) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": references[model, "validation"]}}}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PLACEHOLDER.findall(route.path)
        ]
        parameters += ({"name": name, "in": "query", "schema": {"type": kind}} for name, kind in route.query.items())
        paths.setdefault(_PLACEHOLDER.sub(r"{\1}", route.path), {})[route.method.lower()] = {
            "summary": route.summary,
            "parameters": parameters,
            **({"requestBody": {"required": True, **content(route.body)}} if route.body else {}),
            "responses": {"200": {"description": "Success"}, "default": {"description": "Failure", **content(error)}},
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": title, "version": release()},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"key": []}],
    }
