"""Builds the registry's HTTP application: its routes, and who may use which."""

from aiohttp import web

from compiler_service import console
from compiler_service.api.bodies import ErrorBody
from compiler_service.api.confluent import ConfluentRoutes
from compiler_service.api.extensions import ExtensionRoutes
from compiler_service.api.responses import as_confluent_errors
from compiler_service.registry.catalog import Catalog
from guiderail_shared.http.access import Access, protect
from guiderail_shared.http.openapi import add_routes
from guiderail_shared.http.serving import MAX_BODY


def application(catalog: Catalog, access: Access, inference_url: str | None) -> web.Application:
    app = web.Application(middlewares=[as_confluent_errors], client_max_size=MAX_BODY)
    confluent, extensions = ConfluentRoutes(catalog), ExtensionRoutes(catalog, inference_url)
    writing = [*confluent.write_routes(), *extensions.write_routes()]
    add_routes(app, "Guiderail registry", [*confluent.read_routes(), *extensions.read_routes(), *writing], ErrorBody)
    console.add_routes(app, inference_url)
    protect(app, access, open_paths={"/health", *console.PATHS}, writers={route.handler for route in writing})
    return app
