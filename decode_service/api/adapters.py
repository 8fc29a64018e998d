"""The routes that load and unload LoRA adapters, with vLLM's fields."""

from collections.abc import Iterator
from functools import partial

from aiohttp import web

from decode_service.api.body_reader import BodyReader
from decode_service.frontend.adapters import Adapters
from decode_service.frontend.request.parsing import Fields
from guiderail_shared.http.openapi import Route


class UnloadAdapterBody(Fields):
    """The body of `/v1/unload_lora_adapter`."""

    lora_name: str


class LoadAdapterBody(UnloadAdapterBody):
    """The body of `/v1/load_lora_adapter`."""

    lora_path: str
    load_inplace: bool = False


def adapter_routes(adapters: Adapters, body_reader: BodyReader) -> Iterator[Route]:
    """List the routes, which all need a register key. SGLang has them without `/v1`."""
    load, unload = partial(_load, adapters, body_reader), partial(_unload, adapters, body_reader)
    for prefix in ("/v1", ""):
        yield Route("POST", f"{prefix}/load_lora_adapter", load, "Serve a LoRA adapter", LoadAdapterBody)
        yield Route("POST", f"{prefix}/unload_lora_adapter", unload, "Stop serving one", UnloadAdapterBody)


async def _load(adapters: Adapters, body_reader: BodyReader, http_request: web.Request) -> web.Response:
    async with body_reader.receive(http_request) as (fields, lane):
        body = await lane.run(LoadAdapterBody.of, fields)
    await adapters.load(body.lora_name, body.lora_path, body.load_inplace)
    return web.json_response({"success": True, "loaded_adapters": await adapters.names()})


async def _unload(adapters: Adapters, body_reader: BodyReader, http_request: web.Request) -> web.Response:
    async with body_reader.receive(http_request) as (fields, lane):
        body = await lane.run(UnloadAdapterBody.of, fields)
    await adapters.unload(body.lora_name)
    return web.json_response({"success": True, "loaded_adapters": await adapters.names()})
