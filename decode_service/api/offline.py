"""Answers chat requests for a caller in the same process, as the route would, but with no HTTP and no queue limit."""

import json
import time

from aiohttp import web

from decode_service.api.dialects.chat import Chat
from decode_service.api.json_writing import write_json
from decode_service.frontend.errors import RequestError
from decode_service.frontend.generation import Generation
from decode_service.frontend.lanes import Lane, ThreadLane
from decode_service.frontend.preparation import prepare
from decode_service.frontend.request.parsing import Json, read_object
from decode_service.frontend.served_model import ServedModel

SERVED_MODEL = web.AppKey("served_model", ServedModel)  # Where a decoder's application keeps it.


class OfflineChat:
    def __init__(self, model: ServedModel) -> None:
        self._model, self._threads = model, ThreadLane(2)

    async def complete(self, body: bytes) -> Json:
        """Return the response to the body of a chat request. It raises what the route would answer with."""
        model, lane, arrived = self._model, Lane(self._threads, len(body)), time.monotonic()
        chat = await lane.run(lambda: Chat(model, read_object(body)))
        if (fields := chat.requests[0].body).stream:
            raise RequestError("a reply cannot be streamed in process", "stream")
        async with model.use_adapter(fields.model) as adapter:
            choices = await prepare(model, chat.requests, "", "", adapter, lane)
            generation = Generation(model, choices, arrived, lambda _load: None)
            response: Json = json.loads(write_json(chat.full_response(generation, await generation.collect())))
        return response
