"""Reads request bodies so that a large one neither slows other requests nor exhausts the process's memory.

A large body waits for its share of a fixed budget of bytes before it is read. Blocking work, such as parsing and
tokenizing, has two lanes with threads of their own, so a small request never waits behind a large one. Within a lane,
API keys and their requests take turns. The smallest bodies need no thread.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NamedTuple

from aiohttp import hdrs, web

from decode_service.api.errors import HttpError
from decode_service.frontend.errors import RequestError
from decode_service.frontend.lanes import Lane, ThreadLane
from decode_service.frontend.request.parsing import Json, read_object
from guiderail_shared.http.serving import MAX_BODY
from guiderail_shared.runtime.fair_semaphore import FairSemaphore

_SMALL_BYTES = 128 << 10
_UPLOAD_SECONDS = 120  # For the rest of a large body, once its turn has come.
_MAX_VALUES = 1 << 21  # A value of two bytes can take sixty in Python.
_MAX_MESSAGES = 10_000

TakeBytes = Callable[[int], AbstractAsyncContextManager[None]]


def byte_budget() -> FairSemaphore:
    """Make the budget of bytes for the large bodies that are being read, in all of a decoder's processes."""
    return FairSemaphore(2 * MAX_BODY, reserve=MAX_BODY)


class ReceivedBody(NamedTuple):
    """A parsed body, and the lane for bodies of its size."""

    fields: Json
    lane: Lane  # For whatever else takes time in proportion to the body.


class BodyReader:
    """Reads and parses the bodies of all routes, within one budget of bytes. `take_bytes` waits for a share of it."""

    def __init__(self, take_bytes: TakeBytes) -> None:
        self._small_lane, self._large_lane = ThreadLane(4), ThreadLane(1)
        self._take_bytes = take_bytes

    @asynccontextmanager
    async def receive(self, http_request: web.Request) -> AsyncIterator[ReceivedBody]:
        """Read a request's body as a JSON object. A large one holds its share of the budget until the block exits."""
        _check_size(http_request.content_length or 0)
        data = bytearray()
        if await _read_up_to(http_request, data, _SMALL_BYTES):
            lane = Lane(self._small_lane, len(data))
            yield ReceivedBody(await lane.run(_parse, data), lane)
            return
        size = None if hdrs.CONTENT_ENCODING in http_request.headers else http_request.content_length
        async with self._take_bytes(size or MAX_BODY):
            try:
                async with asyncio.timeout(_UPLOAD_SECONDS):
                    await _read_up_to(http_request, data, MAX_BODY)
            except TimeoutError:
                raise HttpError(f"the body did not arrive within {_UPLOAD_SECONDS} seconds", status=408) from None
            _check_size(len(data))
            lane = Lane(self._large_lane, len(data))
            yield ReceivedBody(await lane.run(_parse, data), lane)


async def _read_up_to(http_request: web.Request, data: bytearray, limit: int) -> bool:
    """Append to `data` until it has more than `limit` bytes. Return whether the body ended first."""
    while len(data) <= limit:
        if not (chunk := await http_request.content.readany()):
            return True
        data += chunk
    return False


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        raise HttpError(f"the body is past the limit of {MAX_BODY >> 20} MiB", status=413)


def _parse(data: bytearray) -> Json:
    """Parse a body, within the limits on values and messages. `data` is emptied, to free its memory."""
    if len(data) > _MAX_VALUES and sum(map(data.count, b",[{")) > _MAX_VALUES:
        raise RequestError(f"the body is past the limit of {_MAX_VALUES:,} commas and opening brackets")
    fields = read_object(data)
    data.clear()
    for name in ("messages", "input"):
        if isinstance(messages := fields.get(name), list) and len(messages) > _MAX_MESSAGES:
            raise RequestError(f"{name} is past the limit of {_MAX_MESSAGES:,} entries", name)
    return fields
