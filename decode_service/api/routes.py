"""The routes, and the two ways to deliver a generation: whole, or as server-sent events."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, aclosing, suppress
from functools import partial

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from decode_service.api import tokenizing
from decode_service.api.dialects.chat import Chat
from decode_service.api.dialects.completion import Completion
from decode_service.api.dialects.interface import Dialect
from decode_service.api.dialects.responses import Responses
from decode_service.api.dialects.responses_body import ResponsesBody
from decode_service.api.dialects.sglang import Generate, GenerateBody
from decode_service.api.errors import ErrorBody, as_http_error, as_openai_errors
from decode_service.api.intake import BodyReader
from decode_service.api.queue_limit import QueueLimit
from decode_service.api.tokenizing import DetokenizeBody, TokenizeBody
from decode_service.frontend.errors import EngineDeadError, RequestError
from decode_service.frontend.generation import Generation
from decode_service.frontend.preparation import prepare
from decode_service.frontend.request.bodies import ChatBody, CompletionBody
from decode_service.frontend.request.parsing import Json
from decode_service.frontend.served_model import ServedModel
from guiderail_shared.http.openapi import Route, add_routes
from guiderail_shared.http.request_log import CALLER
from guiderail_shared.http.serving import release


class InferenceApi:
    """Its queue has room for `most_queued` choices, whether they run or wait."""

    def __init__(self, backend: ServedModel, most_queued: int) -> None:
        self._backend, self._room = backend, QueueLimit(most_queued)
        self._intake, self._release = BodyReader(), release()
        self._flushes = Counter[str]()  # By caller. It salts the cache, so a flush leaves old entries to be evicted.
        self._card = {
            "id": backend.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "guiderail",
            "max_model_len": backend.prompts.context,
        }

    def application(self) -> web.Application:
        app = web.Application(middlewares=[as_openai_errors])
        add_routes(app, "Guiderail inference", list(self._routes()), ErrorBody)
        return app

    def _routes(self) -> Iterator[Route]:
        generate, parts = self._generate, (self._backend, self._intake)
        yield Route("POST", "/v1/chat/completions", partial(generate, Chat), "Chat, as OpenAI does", ChatBody)
        yield Route("POST", "/v1/completions", partial(generate, Completion), "Continue a text", CompletionBody)
        yield Route("POST", "/v1/responses", partial(generate, Responses), "Respond, storing nothing", ResponsesBody)
        yield Route("GET", "/v1/models", self._models, "List the served model")
        yield Route("GET", "/v1/models/{name:.+}", self._model, "Describe the served model")
        yield Route("POST", "/tokenize", partial(tokenizing.tokenize, *parts), "Tokenize a prompt", TokenizeBody)
        yield Route("POST", "/detokenize", partial(tokenizing.detokenize, *parts), "Spell tokens", DetokenizeBody)
        for method in ("POST", "PUT"):
            yield Route(method, "/generate", partial(generate, Generate), "Generate, as SGLang does", GenerateBody)
        for method in ("GET", "POST"):
            yield Route(method, "/flush_cache", self._flush, "Forget the caller's cached prefixes")
        for path in ("/model_info", "/get_model_info", "/server_info", "/get_server_info", "/version"):
            yield Route("GET", path, self._info, "Describe the model and the server")
        yield Route("POST", "/concate_and_append_request", self._health, "Accept SGLang's hint, which is not needed")
        yield Route("GET", "/health", self._health, "Say whether the engine runs")
        yield Route("GET", "/metrics", self._metrics, "Report metrics, for Prometheus")

    async def _health(self, _request: web.Request) -> web.Response:
        self._check_engine()
        return web.Response()

    async def _metrics(self, _request: web.Request) -> web.Response:
        body = generate_latest(self._backend.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _models(self, _request: web.Request) -> web.Response:
        cards = [self._card | {"id": name} for name in (self._backend.name, *self._backend.aliases)]
        return web.json_response({"object": "list", "data": cards})

    async def _model(self, request: web.Request) -> web.Response:
        self._check_model(name := request.match_info["name"])
        return web.json_response(self._card | {"id": name})

    async def _info(self, _request: web.Request) -> web.Response:
        names = dict.fromkeys(("model_path", "tokenizer_path", "served_model_name"), self._backend.name)
        context = self._backend.prompts.context
        return web.json_response({**names, "is_generation": True, "context_length": context, "version": self._release})

    async def _flush(self, request: web.Request) -> web.Response:
        self._flushes[request.get(CALLER, "")] += 1
        return web.Response(text="Cache flushed.\n")

    async def _generate(self, kind: type[Dialect], request: web.Request) -> web.StreamResponse:
        arrived, backend, caller = time.monotonic(), self._backend, request.get(CALLER, "")
        with ExitStack() as stack:
            async with self._intake.receive(request) as (fields, lane):
                dialect = await lane.run(kind, backend, fields)
                body = dialect.asks[0].body
                self._check_model(body.model)
                self._check_engine()
                recount = stack.enter_context(self._room.enter(caller, sum(ask.body.n for ask in dialect.asks)))
                choices = await prepare(backend, dialect.asks, caller, f"{caller} {self._flushes[caller]}", lane)
            generation = Generation(backend, choices, arrived, recount)
            if body.stream:
                return await _stream(request, dialect, generation)
            whole = await asyncio.to_thread(dialect.whole, generation, await generation.wholes())
            return web.json_response(text=await _encoded(whole, dialect))

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._backend.name, *self._backend.aliases):
            message = f"the model '{name}' is not served here; '{self._backend.name}' is"
            raise RequestError(message, "model", code="model_not_found")

    def _check_engine(self) -> None:
        if not self._backend.engine.is_alive:
            raise EngineDeadError("the engine has ended")


async def _encoded(value: object, dialect: Dialect) -> str:
    """Log-probabilities can run to many MB. `json.dumps` would keep every other thread waiting until it was done."""
    if all(ask.top_logprobs is None for ask in dialect.asks):
        return json.dumps(value)
    return await asyncio.to_thread("".join, json.JSONEncoder().iterencode(value))


async def _stream(request: web.Request, dialect: Dialect, generation: Generation) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def send(event: Json) -> None:
        name = f"event: {event['type']}\n" if "type" in event else ""
        await response.write(f"{name}data: {await _encoded(event, dialect)}\n\n".encode())
        await asyncio.sleep(0)  # With a backlog, nothing else here would let another request run.

    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            async with aclosing(dialect.events(generation)) as events:
                async for event in events:
                    await send(event)
        except ConnectionError:
            raise
        except Exception as error:
            await send(dialect.failure(as_http_error(error, request)))
        await response.write_eof(b"" if isinstance(dialect, Responses) else b"data: [DONE]\n\n")
    return response
