"""Spreads one port's connections over several processes: one accepts them all, and hands them out in turn.

Turns are even for a few long connections too, which neither a shared socket nor `SO_REUSEPORT` is. And since only one
process listens, a second service cannot join the port by mistake.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import cycle

from guiderail_shared.runtime.tasks import BackgroundTasks

Server = Callable[[], asyncio.Protocol]
MayTake = Callable[[socket.socket], bool]
_BURST = 128  # Connections that are accepted before anything else may run.
_RETRY_SECONDS = 1
_log = logging.getLogger(__name__)


async def hand_out(listener: socket.socket, server: Server, takers: Sequence[socket.socket], may_take: MayTake) -> None:
    """Accept connections for ever, for this process's `server` and for those behind the Unix sockets `takers`.

    A connection is served here if its taker has no room for it, has ended, or is ruled out by `may_take`.
    """
    loop, background = asyncio.get_running_loop(), BackgroundTasks()
    for one in (listener, *takers):
        one.setblocking(False)
    for turn, taker in enumerate(cycle([None, *takers])):
        if not turn % _BURST:
            await asyncio.sleep(0)
        try:
            connection, _ = await loop.sock_accept(listener)
        except ConnectionError:
            continue
        except OSError as error:  # Most likely, this process has too many open files.
            _log.warning("cannot accept a connection: %s", error.strerror)
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        if taker and may_take(taker):
            with suppress(OSError):
                socket.send_fds(taker, [b"\0"], [connection.fileno()])
                connection.close()
                continue
        background.start(_serve(connection, server))


async def take(source: socket.socket, server: Server) -> None:
    """Serve the connections that arrive over a Unix socket, until that closes."""
    loop, background, is_readable = asyncio.get_running_loop(), BackgroundTasks(), asyncio.Event()
    source.setblocking(False)
    loop.add_reader(source, is_readable.set)
    try:
        while await is_readable.wait():
            try:
                data, numbers, _, _ = socket.recv_fds(source, 1, 1)
            except BlockingIOError:
                is_readable.clear()
                continue
            if not data:
                return
            for number in numbers:  # There is none if this process has too many open files.
                background.start(_serve(socket.socket(fileno=number), server))
    finally:
        loop.remove_reader(source)


async def _serve(connection: socket.socket, server: Server) -> None:
    try:
        await asyncio.get_running_loop().connect_accepted_socket(server, connection)
    except OSError:  # The client has left already.
        connection.close()
