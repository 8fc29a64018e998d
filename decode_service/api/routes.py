"""The routes, and the two ways to deliver a generation: whole, or as server-sent events."""

import asyncio
import json
import time
import uuid
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from decode_service.api.choice import Delta
from decode_service.api.dialects import Chat, Completion, Dialect, Json
from decode_service.api.errors import ApiError, as_openai_errors
from decode_service.api.generation import Backend, Generation
from shared.serving import MAX_BODY


class InferenceApi:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._card = {
            "id": backend.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "guiderail",
            "max_model_len": backend.prompts.context,
        }

    def application(self) -> web.Application:
        app = web.Application(middlewares=[as_openai_errors], client_max_size=MAX_BODY)
        app.add_routes(
            [
                web.post("/v1/chat/completions", partial(self._generate, Chat)),
                web.post("/v1/completions", partial(self._generate, Completion)),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
            ]
        )
        return app

    async def _health(self, _request: web.Request) -> web.Response:
        self._check_engine()
        return web.Response()

    async def _metrics(self, _request: web.Request) -> web.Response:
        body = generate_latest(self._backend.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _models(self, _request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._card]})

    async def _model(self, request: web.Request) -> web.Response:
        self._check_model(request.match_info["name"])
        return web.json_response(self._card)

    async def _generate(self, route: type[Dialect], request: web.Request) -> web.StreamResponse:
        arrived, backend = time.monotonic(), self._backend
        dialect = await asyncio.to_thread(route, backend, await request.read())
        body = dialect.body
        self._check_model(body.model)
        self._check_engine()
        generation = await Generation.prepare(backend, body, await asyncio.to_thread(dialect.ask), arrived)
        envelope = {
            "id": f"{dialect.id_prefix}-{uuid.uuid4().hex}",
            "object": dialect.chunk_object if body.stream else dialect.whole_object,
            "created": int(time.time()),
            "model": backend.name,
        }
        if body.stream:
            return await _stream(request, dialect, generation, envelope)
        return await _whole(dialect, generation, envelope)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._backend.name):
            message = f"the model '{name}' is not served here; '{self._backend.name}' is"
            raise ApiError(message, "model", status=404, code="model_not_found")

    def _check_engine(self) -> None:
        if not self._backend.engine.is_alive:
            raise ApiError("the engine has ended", status=503)


async def _whole(dialect: Dialect, generation: Generation, envelope: Json) -> web.Response:
    wholes = [Delta(index) for index in range(len(generation))]
    async with aclosing(generation.deltas()) as deltas:
        async for delta in deltas:
            whole = wholes[delta.index]
            whole.text += delta.text
            whole.tokens += delta.tokens
            whole.finish, whole.details = delta.finish, delta.details
    choices = [_choice(dialect, whole) for whole in wholes]
    return web.json_response({**envelope, "choices": choices, "usage": generation.usage()})


async def _stream(request: web.Request, dialect: Dialect, generation: Generation, envelope: Json) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def send(data: Any) -> None:
        await response.write(f"data: {json.dumps(data)}\n\n".encode())

    with suppress(ConnectionError):
        await response.prepare(request)
        for index in range(len(generation)):  # Clients need the indexes to appear in order.
            if fields := dialect.opening(index):
                await send({**envelope, "choices": [{"index": index, **fields, "finish_reason": None}]})
        try:
            async with aclosing(generation.deltas()) as deltas:
                async for delta in deltas:
                    await send({**envelope, "choices": [_choice(dialect, delta)]})
            if dialect.body.stream_options.include_usage:
                await send({**envelope, "choices": [], "usage": generation.usage()})
        except ApiError as error:
            await send(error.body())
        await response.write_eof(b"data: [DONE]\n\n")
    return response


def _choice(dialect: Dialect, delta: Delta) -> Json:
    details = {"guiderail": delta.details} if delta.details else {}
    return {"index": delta.index, **dialect.choice(delta), "finish_reason": delta.finish, **details}
