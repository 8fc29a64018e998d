"""The routes of the inference API."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import NamedTuple

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from decode_service.api import delivery, tokenizing
from decode_service.api.adapters import adapter_routes
from decode_service.api.body_reader import BodyReader, TakeBytes
from decode_service.api.dialects.chat import Chat
from decode_service.api.dialects.completion import Completion
from decode_service.api.dialects.decisions import Decisions
from decode_service.api.dialects.decisions_body import DecisionsBody
from decode_service.api.dialects.interface import Dialect
from decode_service.api.dialects.responses import Responses
from decode_service.api.dialects.responses_body import ResponsesBody
from decode_service.api.dialects.sglang import Generate, GenerateBody
from decode_service.api.errors import ErrorBody, as_openai_errors
from decode_service.api.json_writing import write_json
from decode_service.api.ledger import Ledger
from decode_service.api.queue_limit import QueueLimit
from decode_service.api.tokenizing import DetokenizeBody, TokenizeBody
from decode_service.frontend.generation import Generation
from decode_service.frontend.lanes import Lane
from decode_service.frontend.output.choice import ChoiceBuilder
from decode_service.frontend.preparation import GenerationRequest, prepare
from decode_service.frontend.request.bodies import ChatBody, CompletionBody
from decode_service.frontend.scoring.probing import MOST_PROBES
from decode_service.frontend.served_model import ServedModel
from decode_service.processes.errors import EngineDeadError
from guiderail_shared.http.openapi import Route, add_routes
from guiderail_shared.http.request_log import CALLER
from guiderail_shared.http.serving import release


class Commons(NamedTuple):
    """What all of a decoder's API processes have in common."""

    ledger: Ledger
    take_bytes: TakeBytes
    render_metrics: Callable[[], Awaitable[bytes]]
    created: int  # When the model began to be served.


class InferenceApi:
    """The HTTP routes of one served model. At most `max_queued` choices may run or wait, as `QueueLimit` counts."""

    def __init__(self, model: ServedModel, max_queued: int, commons: Commons) -> None:
        self._model, self._queue_limit = model, QueueLimit(max_queued, commons.ledger)
        self._body_reader, self._release = BodyReader(commons.take_bytes), release()
        self._ledger, self._render_metrics = commons.ledger, commons.render_metrics
        self.write_routes = [*adapter_routes(model.adapters, self._body_reader)]  # They need a register key.
        self._model_card = {
            "id": model.name,
            "object": "model",
            "created": commons.created,
            "owned_by": "guiderail",
            "max_model_len": model.tokenizer.max_model_len,
        }

    def application(self) -> web.Application:
        app = web.Application(middlewares=[as_openai_errors])
        add_routes(app, "Guiderail inference", [*self._routes(), *self.write_routes], ErrorBody)
        return app

    def _routes(self) -> Iterator[Route]:
        generate, bound = self._generate, (self._model, self._body_reader)
        yield Route("POST", "/v1/chat/completions", partial(generate, Chat), "Chat, as OpenAI does", ChatBody)
        yield Route("POST", "/v1/completions", partial(generate, Completion), "Continue a text", CompletionBody)
        yield Route("POST", "/v1/responses", partial(generate, Responses), "Respond, storing nothing", ResponsesBody)
        yield Route("POST", "/v1/decisions", self._decide, "Weigh the options of some questions", DecisionsBody)
        yield Route("GET", "/v1/models", self._list_models, "List the served model and its adapters")
        yield Route("GET", "/v1/models/{name:.+}", self._get_model, "Describe the served model")
        yield Route("POST", "/tokenize", partial(tokenizing.tokenize, *bound), "Tokenize a prompt", TokenizeBody)
        yield Route("POST", "/detokenize", partial(tokenizing.detokenize, *bound), "Spell tokens", DetokenizeBody)
        for method in ("POST", "PUT"):
            yield Route(method, "/generate", partial(generate, Generate), "Generate, as SGLang does", GenerateBody)
        for method in ("GET", "POST"):
            yield Route(method, "/flush_cache", self._flush_cache, "Forget the caller's cached prefixes")
        for path in ("/model_info", "/get_model_info", "/server_info", "/get_server_info", "/version"):
            yield Route("GET", path, self._server_info, "Describe the model and the server")
        yield Route("POST", "/concate_and_append_request", self._health, "Accept SGLang's hint, which is not needed")
        yield Route("GET", "/health", self._health, "Say whether the engine runs")
        yield Route("GET", "/metrics", self._metrics, "Report metrics, for Prometheus")

    async def _health(self, _http_request: web.Request) -> web.Response:
        self._check_engine()
        return web.Response()

    async def _metrics(self, _http_request: web.Request) -> web.Response:
        return web.Response(body=await self._render_metrics(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _list_models(self, _http_request: web.Request) -> web.Response:
        cards = [self._model_card | {"id": name} for name in (self._model.name, *self._model.aliases)]
        cards += map(self._adapter_card, await self._model.adapters.names())
        return web.json_response({"object": "list", "data": cards})

    async def _get_model(self, http_request: web.Request) -> web.Response:
        if self._model.adapter_in(name := http_request.match_info["name"]) is None:
            return web.json_response(self._model_card | {"id": name})
        async with self._model.adapters.use(name):
            return web.json_response(self._adapter_card(name))

    def _adapter_card(self, name: str) -> dict[str, object]:
        return self._model_card | {"id": name, "parent": self._model.name}

    async def _server_info(self, _http_request: web.Request) -> web.Response:
        names = dict.fromkeys(("model_path", "tokenizer_path", "served_model_name"), self._model.name)
        names |= self._model.tokenizer.template.formats
        length = self._model.tokenizer.max_model_len
        return web.json_response({**names, "is_generation": True, "context_length": length, "version": self._release})

    async def _flush_cache(self, http_request: web.Request) -> web.Response:
        # The count salts the caches, so a flush leaves old entries to be evicted.
        self._ledger.flushes.add(self._ledger.row(http_request.get(CALLER, "")), 1)
        return web.Response(text="Cache flushed.\n")

    async def _generate(self, dialect_class: type[Dialect], http_request: web.Request) -> web.StreamResponse:
        """Serve a request in a task of its own, so that each of its many wake-ups need not pass every middleware."""
        return await asyncio.create_task(self._serve(dialect_class, http_request))

    async def _serve(self, dialect_class: type[Dialect], http_request: web.Request) -> web.StreamResponse:
        """Serve a request for text in any dialect: read it, admit it, compile and tokenize it, then run it."""
        arrived = time.monotonic()
        async with AsyncExitStack() as stack:
            async with self._body_reader.receive(http_request) as (fields, lane):
                dialect = await lane.run(dialect_class, self._model, fields)
                count = sum(request.body.n for request in dialect.requests)
                choices, recount = await self._admit(stack, http_request, dialect.requests, count, lane)
            generation = Generation(self._model, choices, arrived, recount)
            if dialect.requests[0].body.stream:
                return await delivery.stream(http_request, dialect, generation)
            return await delivery.respond(dialect, generation)

    async def _decide(self, http_request: web.Request) -> web.Response:
        arrived = time.monotonic()
        async with AsyncExitStack() as stack:
            async with self._body_reader.receive(http_request) as (fields, lane):
                decisions = await lane.run(Decisions, self._model, fields)
                count = min(len(decisions.requests), MOST_PROBES, self._queue_limit.size)
                prompts, _ = await self._admit(stack, http_request, decisions.requests, count, lane)
            response = await decisions.decide([one.engine_request for one in prompts], arrived)
            return web.Response(body=write_json(response), content_type="application/json")

    async def _admit(
        self,
        stack: AsyncExitStack,
        http_request: web.Request,
        requests: Sequence[GenerationRequest],
        count: int,
        lane: Lane,
    ) -> tuple[list[ChoiceBuilder], Callable[[int], None]]:
        """Hold a request's adapter and `count` places in the queue until the stack is left, and prepare its choices.

        The callback takes how many of the places are still needed.
        """
        model, caller = self._model, http_request.get(CALLER, "")
        adapter = await stack.enter_async_context(model.use_adapter(requests[0].body.model))
        self._check_engine()
        recount = stack.enter_context(self._queue_limit.admit(caller, count))
        cache_salt = f"{caller} {self._ledger.flushes[self._ledger.row(caller)]}"
        return await prepare(model, requests, caller, cache_salt, adapter, lane), recount

    def _check_engine(self) -> None:
        if not self._model.engine.is_alive:
            raise EngineDeadError("the engine has ended")
