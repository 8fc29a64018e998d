"""A service's own helper process, and the private socket between the two.

Both ends run this project's code, so messages are pickled. A child ends as soon as its parent does, however busy it is.
"""

import asyncio
import os
import pickle
import socket
import struct
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self

_LENGTH = struct.Struct("<Q")


def _pack(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class ChildProcess:
    """The parent's handle on a child: it starts the child, exchanges messages with it, and kills it."""

    def __init__(
        self, process: asyncio.subprocess.Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer

    @classmethod
    async def start(cls, module: str, defaults: Mapping[str, str] | None = None) -> Self:
        """Run a module as a program, with `defaults` for variables that the environment does not set."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", module, str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**(defaults or {}), **os.environ},
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )
        return cls(process, *await asyncio.open_connection(sock=ours))

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None and not self._reader.at_eof()

    def send(self, message: object) -> None:
        self._writer.write(_pack(message))

    async def receive(self) -> Any:
        """Wait for the child's next message. Raises `EOFError` once the child has ended."""
        try:
            (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length))
        except ConnectionError:
            raise EOFError from None

    async def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()
        self._writer.close()
        await self._process.wait()


class ParentProcess:
    """The child's handle on its parent. Messages arrive in `inbox`."""

    def __init__(self) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self._socket = socket.socket(fileno=int(sys.argv[1]))
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: object) -> None:
        with suppress(ConnectionError):
            self._socket.sendall(_pack(message))

    def _listen(self) -> None:
        stream = self._socket.makefile("rb")
        try:
            while True:
                (length,) = _LENGTH.unpack(stream.read(_LENGTH.size))
                self.inbox.put(pickle.loads(stream.read(length)))
        finally:
            os._exit(0)
