"""Runs an aiohttp application as a service: claim the port, start up, serve until a signal, clean up."""

import asyncio
import errno
import logging
import signal
import socket
from contextlib import AbstractAsyncContextManager, suppress
from importlib import metadata

from aiohttp import web

MAX_BODY = 32 << 20
CALLER = web.RequestKey("caller", str)  # Stands for a request's API key. Different callers share no cached prefix.
FAILURE = web.AppKey("failure", asyncio.Future[str])  # An application that has one ends when it says why.
_log = logging.getLogger(__name__)


class StartupError(Exception):
    """A service cannot start, or cannot go on. The message is the one line that its operator sees."""


def release() -> str:
    try:
        return metadata.version("guiderail")
    except metadata.PackageNotFoundError:  # It runs from a checkout.
        return "unknown"


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    for package in ("compiler_service", "decode_service", "guiderail", "shared"):
        logging.getLogger(package).setLevel(logging.INFO)


def claim(host: str, port: int) -> socket.socket:
    """Bind without listening: a taken port fails before any slow start-up, and no client connects too early."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        claimed = socket.socket(family)
        claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        claimed.bind(address)
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    return claimed


def run(name: str, service: AbstractAsyncContextManager[web.Application], claimed: socket.socket) -> None:
    with suppress(asyncio.CancelledError):
        asyncio.run(_serve(name, service, claimed))


async def _serve(name: str, service: AbstractAsyncContextManager[web.Application], claimed: socket.socket) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
    host, port = claimed.getsockname()[:2]
    async with service as app:
        # Cancelling a handler is how a client's hang-up reaches the engine.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            try:
                await web.SockSite(runner, claimed, backlog=1024).start()
            except OSError as error:
                raise _cannot_listen(host, port, error) from None
            _log.info("%s is ready at http://%s:%d", name, host, port)
            raise StartupError(await asyncio.shield(app.get(FAILURE) or asyncio.Future()))
        finally:
            await runner.cleanup()


def _cannot_listen(host: str, port: int, error: OSError) -> StartupError:
    if error.errno == errno.EADDRINUSE:
        return StartupError(f"port {port} on {host} is already in use")
    return StartupError(f"cannot listen on {host}:{port}: {error.strerror}")
