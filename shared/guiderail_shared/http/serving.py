"""Runs an aiohttp application as a service: bind the port, start up, serve until a signal, drain, clean up."""

import asyncio
import errno
import logging
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from importlib import metadata
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from guiderail_shared.http.request_log import log_requests
from guiderail_shared.runtime.errors import StartupError

MAX_BODY = 32 << 20
FAILURE = web.AppKey("failure", asyncio.Future[str])  # An application that has one ends when it says why.
SETTLE = web.AppKey[Callable[[], Awaitable[None]]]("settle")  # Waits for the work that did not come by HTTP.
_LINGER_SECONDS = 2  # For which a service that has failed says so to those who ask, before it ends.
_UNREAD_SECONDS = 60  # After which a client that takes none of what is sent to it loses its connection.
_log = logging.getLogger(__name__)


def release() -> str:
    """Return the installed version of Guiderail, or `unknown`."""
    try:
        return metadata.version("guiderail")
    except metadata.PackageNotFoundError:  # It runs from a checkout.
        return "unknown"


def bind_port(host: str, port: int, unread_seconds: int = _UNREAD_SECONDS) -> socket.socket:
    """Bind without listening: a taken port fails before any slow start-up, and no client connects too early."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if sys.platform == "linux":  # Each connection inherits it.
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * unread_seconds)
        bound.bind(address)
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    return bound


def run(
    name: str, service: AbstractAsyncContextManager[web.Application], bound: socket.socket, drain_seconds: float
) -> None:
    """Serve on a bound socket until a signal.

    SIGTERM lets requests finish for up to `drain_seconds`, and SIGINT does not wait for them.
    """
    with suppress(asyncio.CancelledError):
        asyncio.run(_serve(name, service, bound, drain_seconds))


class _InFlightRequests:
    """Counts the requests in flight. Once it stops accepting, it turns new ones away, health checks too."""

    def __init__(self) -> None:
        self.is_accepting = False
        self.drained = asyncio.Event()
        self.drained.set()
        self.count = 0

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if not self.is_accepting:
            raise web.HTTPServiceUnavailable(text="the server is shutting down")
        self.count += 1
        self.drained.clear()
        try:
            return await handler(request)
        finally:
            self.count -= 1
            if not self.count:
                self.drained.set()


async def _serve(
    name: str, service: AbstractAsyncContextManager[web.Application], bound: socket.socket, drain_seconds: float
) -> None:
    task, loop, requests = asyncio.current_task(), asyncio.get_running_loop(), _InFlightRequests()
    assert task is not None
    terminated: asyncio.Future[None] = loop.create_future()

    def interrupt() -> None:
        if not task.cancelling():
            task.cancel()

    def terminate() -> None:
        if not requests.is_accepting and not terminated.done():
            interrupt()
        if not terminated.done():
            terminated.set_result(None)

    loop.add_signal_handler(signal.SIGINT, interrupt)
    loop.add_signal_handler(signal.SIGTERM, terminate)
    host, port = bound.getsockname()[:2]
    async with service as app:
        app.middlewares.append(requests.admit)
        log_requests(app)
        # Cancelling a handler is how a client's hang-up reaches the engine.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            requests.is_accepting = True
            try:
                await web.SockSite(runner, bound, backlog=1024).start()
            except OSError as error:
                raise _cannot_listen(host, port, error) from None
            _log.info("%s is ready at http://%s:%d", name, host, port)
            failure: asyncio.Future[Any] = app.get(FAILURE) or loop.create_future()
            await asyncio.wait([failure, terminated], return_when=asyncio.FIRST_COMPLETED)
            if failure.done():
                await asyncio.sleep(_LINGER_SECONDS)
                raise StartupError(failure.result())
            requests.is_accepting = False
            _log.info("%s is draining %d requests", name, requests.count)
            with suppress(TimeoutError):
                async with asyncio.timeout(drain_seconds):
                    await requests.drained.wait()
                    if settle := app.get(SETTLE):
                        await settle()
        finally:
            await runner.cleanup()


def _cannot_listen(host: str, port: int, error: OSError) -> StartupError:
    if error.errno == errno.EADDRINUSE:
        return StartupError(f"port {port} on {host} is already in use")
    return StartupError(f"cannot listen on {host}:{port}: {error.strerror}")
