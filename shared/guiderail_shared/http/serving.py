"""Runs an aiohttp application as a service: bind the port, start up, serve until a signal, drain, clean up."""

import asyncio
import errno
import gc
import logging
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Container, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from importlib import metadata
from typing import Any, NamedTuple

import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler

from guiderail_shared.http import handoff
from guiderail_shared.http.request_log import log_requests
from guiderail_shared.runtime.errors import StartupError
from guiderail_shared.runtime.tasks import BackgroundTasks

MAX_BODY = 32 << 20
FAILURE = web.AppKey("failure", asyncio.Future[str])  # An application that has one ends when it says why.
SETTLE = web.AppKey[Callable[[], Awaitable[None]]]("settle")  # Waits for the work that did not come by HTTP.
_LINGER_SECONDS = 2  # For which a service that has failed says so to those who ask, before it ends.
_UNREAD_SECONDS = 60  # After which a client that takes none of what is sent to it loses its connection.
_BACKLOG = 1024
_YOUNG_OBJECTS = 100_000  # Between collections. With fewer than the open requests hold, those are walked over and over.
_log = logging.getLogger(__name__)


class Secondaries(NamedTuple):
    """The other processes that serve an application. Each runs it with `run_secondary`."""

    takers: Sequence[socket.socket]  # Over which they are handed connections.
    silent: Container[socket.socket]  # Those of the takers whose process does not answer at present.
    lost: asyncio.Future[str]  # Says so when one has ended. The service then drains, and fails.
    drain: Callable[[], Awaitable[None]]  # Has them finish their requests, and end.


SECONDARIES = web.AppKey("secondaries", Secondaries)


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
        uvloop.run(_serve(name, service, bound, drain_seconds))


def run_secondary(service: AbstractAsyncContextManager[web.Application], source: socket.socket) -> None:
    """Serve the connections that another process hands over through `source`. That one also limits a drain's time."""
    with suppress(asyncio.CancelledError):
        uvloop.run(_serve(None, service, source, None))


class _InFlightRequests:
    """Counts the requests in flight. Once it stops accepting, it turns new ones away, health checks too."""

    def __init__(self) -> None:
        self.has_started = self.is_accepting = False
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
    name: str | None,
    service: AbstractAsyncContextManager[web.Application],
    bound: socket.socket,
    drain_seconds: float | None,
) -> None:
    """Start up, serve and drain. A secondary has no `name`, and its connections come through `bound`."""
    task, loop, requests = asyncio.current_task(), asyncio.get_running_loop(), _InFlightRequests()
    assert task is not None
    terminated: asyncio.Future[None] = loop.create_future()

    def interrupt() -> None:
        if not task.cancelling():
            task.cancel()

    def terminate() -> None:
        if not requests.has_started and not terminated.done():
            interrupt()
        if not terminated.done():
            terminated.set_result(None)

    loop.add_signal_handler(signal.SIGINT, interrupt)
    loop.add_signal_handler(signal.SIGTERM, terminate)
    async with service as app:
        app.middlewares.append(requests.admit)
        log_requests(app)
        # Cancelling a handler is how a client's hang-up reaches the engine.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        gc.freeze()  # Otherwise each full collection would stall requests, to walk through all that was imported.
        gc.set_threshold(_YOUNG_OBJECTS)
        secondaries, accepting = app.get(SECONDARIES), BackgroundTasks()
        try:
            requests.has_started = requests.is_accepting = True
            await _start_accepting(name, runner, bound, accepting, lambda: not requests.is_accepting)
            failure: asyncio.Future[Any] = app.get(FAILURE) or loop.create_future()
            lost = secondaries.lost if secondaries else loop.create_future()
            await asyncio.wait([failure, lost, terminated], return_when=asyncio.FIRST_COMPLETED)
            if failure.done():
                await asyncio.sleep(_LINGER_SECONDS)
                raise StartupError(failure.result())
            reason = None if terminated.done() else lost.result()
            requests.is_accepting = False
            _log.info("%s is draining %d requests", name or "a secondary process", requests.count)
            with suppress(TimeoutError):
                async with asyncio.timeout(drain_seconds):
                    await asyncio.gather(requests.drained.wait(), *([secondaries.drain()] if secondaries else []))
                    if settle := app.get(SETTLE):
                        await settle()
            if reason:
                raise StartupError(reason)
        finally:
            await accepting.stop()
            await runner.cleanup()


async def _start_accepting(
    name: str | None,
    runner: web.AppRunner,
    bound: socket.socket,
    accepting: BackgroundTasks,
    is_draining: Callable[[], bool],
) -> None:
    assert runner.server
    if name is None:
        accepting.start(handoff.take(bound, runner.server))
        return
    host, port = bound.getsockname()[:2]
    try:
        if secondaries := runner.app.get(SECONDARIES):
            bound.listen(_BACKLOG)

            def may_take(taker: socket.socket) -> bool:
                return not is_draining() and taker not in secondaries.silent  # One that drains may end without reading.

            accepting.start(handoff.hand_out(bound, runner.server, secondaries.takers, may_take))
        else:
            await web.SockSite(runner, bound, backlog=_BACKLOG).start()
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    _log.info("%s is ready at http://%s:%d", name, host, port)


def _cannot_listen(host: str, port: int, error: OSError) -> StartupError:
    if error.errno == errno.EADDRINUSE:
        return StartupError(f"port {port} on {host} is already in use")
    return StartupError(f"cannot listen on {host}:{port}: {error.strerror}")
