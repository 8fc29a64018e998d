"""A service's own helper process, with a channel between the two.

A child ends as soon as its parent does, however busy it is.
"""

import asyncio
import os
import socket
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from guiderail_shared.runtime.channel import BlockingChannel, Channel, Inbox


class ChildProcess:
    """The parent's handle on a child: it starts the child, exchanges messages with it, and kills it."""

    def __init__(self, process: asyncio.subprocess.Process, channel: Channel) -> None:
        self.channel, self._process = channel, process

    @classmethod
    async def start(
        cls, module: str, defaults: Mapping[str, str] | None = None, sockets: Sequence[socket.socket] = ()
    ) -> Self:
        """Run a module as a program, with `defaults` for variables that the environment does not set.

        The child inherits `sockets`, which are closed here.
        """
        ours, theirs = socket.socketpair()
        numbers = [one.fileno() for one in (theirs, *sockets)]
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", module, *map(str, numbers)),
                stdin=asyncio.subprocess.PIPE,  # It closes when this process ends, in whatever way.
                pass_fds=numbers,
                env={**(defaults or {}), **os.environ},
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )
        finally:
            for one in (theirs, *sockets):
                one.close()
        return cls(process, await Channel.open(ours))

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None and self.channel.is_open

    def send(self, message: object) -> None:
        self.channel.send(message)

    async def receive(self) -> Any:
        """Wait for the child's next message. Raises `EOFError` once the child has ended."""
        return await self.channel.receive()

    async def terminate(self) -> None:
        """Send SIGTERM, and wait until the child has ended."""
        with suppress(ProcessLookupError):
            self._process.terminate()
        await self._process.wait()

    async def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()
        self.channel.close()
        await self._process.wait()


def join_parent() -> list[socket.socket]:
    """Tie a child's life to its parent's. Return its socket to the parent, and then the others that it inherited."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
    return [socket.socket(fileno=int(number)) for number in sys.argv[1:]]


class _ParentsInbox(Inbox):
    def get(self) -> Any:
        try:
            return super().get()
        except EOFError:
            os._exit(0)


class ParentProcess(BlockingChannel):
    """A blocking child's channel to its parent. `sockets` are all that it inherited, and the first is this one's."""

    def __init__(self) -> None:
        self.sockets = join_parent()
        super().__init__(self.sockets[0])
        self.inbox = _ParentsInbox(self.sockets[0])
