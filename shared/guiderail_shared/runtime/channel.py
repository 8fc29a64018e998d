"""Messages over a private socket between two of a service's processes: for an event loop, a selector or blocking code.

Both ends run this project's code, so messages are pickled.
"""

import asyncio
import pickle
import socket
import struct
from contextlib import suppress
from typing import Any, Self

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 16


def _pack(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class Channel:
    """An event loop's end of the socket. Sending never waits."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, connection: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=connection))

    @property
    def is_open(self) -> bool:
        return not self._reader.at_eof()

    def send(self, message: object) -> None:
        """Send a message, unless the socket has closed."""
        if not self._writer.is_closing():
            self._writer.write(_pack(message))

    async def receive(self) -> Any:
        """Wait for the next message. Raises `EOFError` once the other end has closed."""
        try:
            (length,) = _LENGTH.unpack(await self._reader.readexactly(_LENGTH.size))
            return pickle.loads(await self._reader.readexactly(length))
        except ConnectionError:
            raise EOFError from None

    def close(self) -> None:
        self._writer.close()


class PolledChannel:
    """An end of the socket that never waits, not even for the rest of a message. A selector says when to call it."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket, self._received, self._unsent = connection, bytearray(), bytearray()

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def is_amid_message(self) -> bool:
        """Whether a message is only partly received or sent."""
        return bool(self._received or self._unsent)

    def send(self, message: object) -> None:
        """Send a message, unless the other end has closed. What the socket has no room for is kept for `flush`."""
        self._unsent += _pack(message)
        self.flush()

    def flush(self) -> bool:
        """Send what the socket has room for, and tell whether that was anything."""
        before = len(self._unsent)
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()
        return len(self._unsent) < before

    def receive(self) -> list[Any]:
        """Read once, and return the messages that this completes. Raises `EOFError` once the other end has closed."""
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        self._received += data
        received, messages = self._received, []
        while len(received) >= _LENGTH.size and len(received) >= (
            end := _LENGTH.size + _LENGTH.unpack_from(received)[0]
        ):
            messages.append(pickle.loads(received[_LENGTH.size : end]))
            del received[:end]
        return messages


class Inbox:
    """The messages that wait in a blocking socket. None is read ahead, so another channel can take the socket over."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection

    def get(self) -> Any:
        """Wait for the next message. Raises `EOFError` once the other end has closed."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def _read(self, size: int) -> bytes:
        data = b""
        with suppress(ConnectionError):
            while len(data) < size and (more := self._socket.recv(size - len(data), socket.MSG_WAITALL)):
                data += more
        if len(data) < size:
            raise EOFError
        return data


class BlockingChannel:
    """The end of the socket in a process that has no event loop. Messages arrive in `inbox`."""

    def __init__(self, connection: socket.socket) -> None:
        self.inbox, self._socket = Inbox(connection), connection

    def send(self, message: object) -> None:
        """Send a message, unless the other end has closed."""
        with suppress(ConnectionError):
            self._socket.sendall(_pack(message))
