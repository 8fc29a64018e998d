"""The two ways to deliver a generation: as one JSON response, or as server-sent events.

Log-probabilities can run to many MB. A reply that has them is written in a thread and in pieces, since one call
would hold the GIL until it was done.
"""

import asyncio
import json
from collections.abc import Callable, Iterable
from contextlib import aclosing, suppress

from aiohttp import web

from decode_service.api.dialects.interface import Dialect
from decode_service.api.dialects.responses import Responses
from decode_service.api.errors import as_http_error
from decode_service.api.json_writing import write_json
from decode_service.frontend.generation import Generation
from decode_service.frontend.lanes import SMALL_WORK
from decode_service.frontend.request.parsing import Json

_JSON_HEADERS = {"Content-Type": "application/json; charset=utf-8"}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


class _EventStream(web.StreamResponse):
    _send_headers_immediately = False  # They go with the first write, as those of aiohttp's own `Response` do.


async def respond(dialect: Dialect, generation: Generation) -> web.Response:
    """Run a generation to its end, and return it as one response."""
    choices, has_logprobs = await generation.collect(), _has_logprobs(dialect)

    def write() -> bytes:
        return (_in_pieces if has_logprobs else write_json)(dialect.full_response(generation, choices))

    tokens = sum(len(choice.engine_request.prompt) + choice.completion_tokens for choice in generation.choices)
    if has_logprobs or tokens > SMALL_WORK:
        return _json_response(await asyncio.to_thread(write))
    await asyncio.sleep(0)  # Each is a stage of its own, for the reason that `lanes` gives.
    data = write()
    await asyncio.sleep(0)
    return _json_response(data)


async def stream(http_request: web.Request, dialect: Dialect, generation: Generation) -> web.StreamResponse:
    """Send a generation as server-sent events, with one write for each delta. A failure is sent as an event too."""
    response, has_logprobs, last = _EventStream(headers=_STREAM_HEADERS), _has_logprobs(dialect), b""
    with suppress(ConnectionError):
        await response.prepare(http_request)
        try:
            await response.write(_framed(dialect.first_events(generation)))
            async with aclosing(generation.deltas()) as deltas:
                async for delta in deltas:
                    events = dialect.events(generation, delta)
                    data = await asyncio.to_thread(_framed, events, _in_pieces) if has_logprobs else _framed(events)
                    await asyncio.sleep(0)  # Writing is a stage of its own, for the reason that `lanes` gives.
                    if generation.is_finished:
                        last = data
                    else:
                        await response.write(data)
        except ConnectionError:
            raise
        except Exception as error:
            last = _framed([dialect.error_event(as_http_error(error, http_request))])
        await response.write_eof(last if isinstance(dialect, Responses) else last + b"data: [DONE]\n\n")
    return response


def _json_response(data: bytes) -> web.Response:
    return web.Response(body=data, headers=_JSON_HEADERS)


def _has_logprobs(dialect: Dialect) -> bool:
    return any(request.top_logprobs is not None for request in dialect.requests)


def _in_pieces(value: object) -> bytes:
    return "".join(json.JSONEncoder().iterencode(value)).encode()


def _framed(events: Iterable[Json], dumps: Callable[[object], bytes] = write_json) -> bytes:
    """Write events as a stream has them. Each is serialized before the next is made."""
    data = b""
    for event in events:
        name = f"event: {event['type']}\n".encode() if "type" in event else b""
        data += b"%bdata: %b\n\n" % (name, dumps(event))
    return data
