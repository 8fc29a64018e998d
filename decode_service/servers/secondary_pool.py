"""The first API process's handle on its secondaries."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, Self

from decode_service.metrics.gathering import TallySource
from decode_service.servers.settings import ServerSetup
from guiderail_shared.http.serving import Secondaries
from guiderail_shared.runtime.child import ChildProcess
from guiderail_shared.runtime.errors import StartupError
from guiderail_shared.runtime.remote import Remote
from guiderail_shared.runtime.tasks import BackgroundTasks


class SecondaryPool:
    """Starts the secondaries, answers their calls, and notices when one ends. It may have none."""

    def __init__(self, children: Sequence[ChildProcess], takers: Sequence[socket.socket]) -> None:
        self._children, self._background = children, BackgroundTasks()
        self.secondaries = Secondaries(takers, asyncio.get_running_loop().create_future(), self._drain)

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

    async def connect(self, **offered: Callable[..., Any]) -> list[TallySource]:
        """Let the secondaries call what is `offered`, and wait until all are ready. Return their tallies' sources."""
        remotes = [Remote(child.channel, offered) for child in self._children]
        for number, remote in enumerate(remotes, 1):
            self._background.start(self._serve(number, remote))
        sources: list[TallySource] = [partial(remote.call, "take_tally") for remote in remotes]
        for number, source in enumerate(sources, 1):
            try:
                await source()  # Its first answer, which has nothing in it yet, shows that it is ready.
            except EOFError:
                raise StartupError(f"API process {number} has ended while it was starting") from None
        return sources

    async def _serve(self, number: int, remote: Remote) -> None:
        await remote.serve()
        if not self.secondaries.lost.done():
            self.secondaries.lost.set_result(f"API process {number} has ended")

    async def _drain(self) -> None:
        await asyncio.gather(*(child.terminate() for child in self._children))
