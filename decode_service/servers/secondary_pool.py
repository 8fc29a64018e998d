"""The first API process's handle on its secondaries."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, Self

from decode_service.metrics.gathering import TallySource
from decode_service.servers.settings import ServerSetup
from guiderail_shared.http.serving import Secondaries
from guiderail_shared.runtime.child import ChildProcess
from guiderail_shared.runtime.errors import StartupError
from guiderail_shared.runtime.remote import Remote
from guiderail_shared.runtime.tasks import BackgroundTasks

_PING_SECONDS = 2  # A secondary is asked this often whether it runs, and has as long to answer.
_MOST_MISSES = 30  # After which it is killed: it may hold room in the queue, and some of the budget for large bodies.
_log = logging.getLogger(__name__)


class SecondaryPool:
    """Starts the secondaries, answers their calls, and notices when one ends or is stuck. It may have none."""

    def __init__(self, children: Sequence[ChildProcess], takers: Sequence[socket.socket]) -> None:
        self._children, self._background = children, BackgroundTasks()
        self._silent: set[socket.socket] = set()
        self.secondaries = Secondaries(takers, self._silent, asyncio.get_running_loop().create_future(), self._drain)

    @classmethod
    @asynccontextmanager
    async def start(cls, setup: ServerSetup, to_engine: Sequence[socket.socket]) -> AsyncIterator[Self]:
        """Start a secondary for each of these sockets to the engine, and kill them when the block is left."""
        async with AsyncExitStack() as stack:
            children, takers = list[ChildProcess](), list[socket.socket]()
            for number, own in enumerate(to_engine, 1):
                ours, theirs = socket.socketpair()
                takers.append(stack.enter_context(ours))
                children.append(await ChildProcess.start("decode_service.servers.secondary", sockets=(own, theirs)))
                stack.push_async_callback(children[-1].kill)
                children[-1].send(setup._replace(number=number))
            pool = cls(children, takers)
            stack.push_async_callback(pool._background.stop)
            yield pool

    async def connect(self, failure: asyncio.Future[str], **offered: Callable[..., Any]) -> list[TallySource]:
        """Let the secondaries call what is `offered`, and wait until all are ready. Return their tallies' sources.

        They are told of the engine's `failure`, since only this process hears from every rank.
        """
        remotes = [Remote(child.channel, offered) for child in self._children]
        for number, remote in enumerate(remotes, 1):
            self._background.start(self._serve(number, remote))
        for number, remote in enumerate(remotes, 1):
            try:
                await remote.call("ping")  # It answers only once it is ready.
            except EOFError:
                raise StartupError(f"API process {number} has ended while it was starting") from None
            self._background.start(self._watch(number, remote))
            self._background.start(_relay(failure, remote))
        return [partial(remote.call, "take_tally") for remote in remotes]

    async def _serve(self, number: int, remote: Remote) -> None:
        await remote.serve()
        self._lose(f"API process {number} has ended")

    async def _watch(self, number: int, remote: Remote) -> None:
        """Keep new connections from a secondary while it does not answer, and kill it if that lasts.

        Misses are counted, and not the time, so that a pause of the whole service is not held against it.
        """
        taker, misses = self.secondaries.takers[number - 1], 0
        while misses < _MOST_MISSES:
            try:
                async with asyncio.timeout(_PING_SECONDS):
                    await remote.call("ping")
            except EOFError:
                return
            except TimeoutError:
                misses += 1
                if misses == 1:
                    _log.warning("API process %d does not answer, and gets no new connections until it does", number)
                self._silent.add(taker)
            else:
                misses = 0
                self._silent.discard(taker)
                await asyncio.sleep(_PING_SECONDS)
        self._lose(f"API process {number} has not answered for {_MOST_MISSES * _PING_SECONDS} seconds")
        await self._children[number - 1].kill()

    def _lose(self, reason: str) -> None:
        if not self.secondaries.lost.done():
            self.secondaries.lost.set_result(reason)

    async def _drain(self) -> None:
        await asyncio.gather(*(child.terminate() for child in self._children))


async def _relay(failure: asyncio.Future[str], remote: Remote) -> None:
    with suppress(EOFError):
        await remote.call("fail", await asyncio.shield(failure))
