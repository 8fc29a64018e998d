"""Reads and tokenizes requests so that a large one costs its neighbours neither their pace nor the process's memory.

Large bodies wait for a share of a fixed number of bytes before they are read. Blocking work has two lanes, each with
threads of its own, so a small request never waits behind a large one. In a lane, keys and requests take turns.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from aiohttp import hdrs, web

from decode_service.api.errors import HttpError
from decode_service.frontend.errors import RequestError
from decode_service.frontend.lanes import ThreadLane
from decode_service.frontend.request.parsing import Json, read_object
from guiderail_shared.http.serving import MAX_BODY
from guiderail_shared.runtime.fair_semaphore import FairSemaphore

_SMALL_BYTES = 128 << 10
_UPLOAD_SECONDS = 120  # For the rest of a large body, once its turn has come.
_MAX_VALUES = 1 << 21  # A value of two bytes can take sixty in Python.
_MAX_MESSAGES = 10_000


class ReceivedBody(NamedTuple):
    fields: Json
    lane: ThreadLane  # For whatever else takes time in proportion to the body.


class BodyReader:
    def __init__(self) -> None:
        self._small, self._large = ThreadLane(4), ThreadLane(1)
        self._bytes = FairSemaphore(2 * MAX_BODY, reserve=MAX_BODY)

    @asynccontextmanager
    async def receive(self, request: web.Request) -> AsyncIterator[ReceivedBody]:
        """Read a request's body as a JSON object. A large one holds its share of the bytes until the block is left."""
        _check_size(request.content_length or 0)
        data = bytearray()
        if await _read(request, data, _SMALL_BYTES):
            yield ReceivedBody(await self._small.run(_fields, data), self._small)
            return
        size = None if hdrs.CONTENT_ENCODING in request.headers else request.content_length
        async with self._bytes.take(size or MAX_BODY):
            try:
                await asyncio.wait_for(_read(request, data, MAX_BODY), _UPLOAD_SECONDS)
            except TimeoutError:
                raise HttpError(f"the body did not arrive within {_UPLOAD_SECONDS} seconds", status=408) from None
            _check_size(len(data))
            yield ReceivedBody(await self._large.run(_fields, data), self._large)


async def _read(request: web.Request, data: bytearray, most: int) -> bool:
    """Add to `data` until it has more than `most` bytes. Returns whether the body ended first."""
    while len(data) <= most:
        if not (chunk := await request.content.readany()):
            return True
        data += chunk
    return False


def _check_size(size: int) -> None:
    if size > MAX_BODY:
        raise HttpError(f"the body is past the limit of {MAX_BODY >> 20} MiB", status=413)


def _fields(data: bytearray) -> Json:
    """Parse a body, and empty it."""
    if len(data) > _MAX_VALUES and sum(map(data.count, b",[{")) > _MAX_VALUES:
        raise RequestError(f"the body is past the limit of {_MAX_VALUES:,} commas and opening brackets")
    fields = read_object(data)
    data.clear()
    for name in ("messages", "input"):
        if isinstance(messages := fields.get(name), list) and len(messages) > _MAX_MESSAGES:
            raise RequestError(f"{name} is past the limit of {_MAX_MESSAGES:,} entries", name)
    return fields
