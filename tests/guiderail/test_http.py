"""The client's blocking and async methods give one meaning to each kind of reply."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from guiderail.http import ApiError, Http

EVENT, DONE = b'data: {"n": 1}\n\n', b"data: [DONE]\n\n"
REFUSAL = b'{"error": {"message": "no", "code": "why"}}'


async def blocking(http, url):
    return await asyncio.to_thread(list, http.events(url, {}))


async def awaited(http, url):
    return [event async for event in http.aevents(url, {})]


@pytest.mark.parametrize("read", [blocking, awaited])
@pytest.mark.parametrize(
    ("status", "body", "breaks", "outcome"),
    [
        (200, EVENT + DONE, False, [{"n": 1}]),
        (200, EVENT + DONE, True, [{"n": 1}]),
        (200, EVENT, False, ("the stream ended before its reply did", None, None)),
        (200, EVENT + b"data: " + REFUSAL + b"\n\n", False, ("no", None, "why")),
        (400, REFUSAL, False, ("no", 400, "why")),
        (502, b"", False, ("status 502: ", 502, None)),
    ],
)
async def test_a_stream_gives_its_events_or_the_cause_of_its_failure(read, status, body, breaks, outcome):
    async def answer(request):
        await request.read()
        response = web.StreamResponse(status=status)
        await response.prepare(request)
        await response.write(body)
        if breaks:
            request.transport.close()
        return response

    app, http = web.Application(), Http(None, 10)
    app.router.add_post("/", answer)
    async with TestServer(app) as server:
        try:
            found = await read(http, str(server.make_url("/")))
        except ApiError as error:
            found = str(error), error.status, error.code
    http.close()
    await http.aclose()
    assert found == outcome
