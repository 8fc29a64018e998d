"""The decoder's end of the link. It says hello on each new connection, takes what is pushed, and asks questions.

Each connection gets a new socket: ZeroMQ would give up after a bad frame or key, and would deliver stale messages.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import zmq
from zmq.utils.monitor import parse_monitor_message

from guiderail_shared.link import sockets, wire
from guiderail_shared.runtime.errors import StartupError
from guiderail_shared.runtime.tasks import BackgroundTasks

_CONNECT_SECONDS = 1  # A question waits this long for a link that is just coming up.
_WELCOME_SECONDS = 10
_ANSWER_SECONDS = 120
_Answer = TypeVar("_Answer", wire.Resolved, wire.Compiled)
_log = logging.getLogger(__name__)


class RefusedError(Exception):
    """A grammar cannot be had: it is invalid or unknown, or the compiler cannot be reached."""

    def __init__(self, reason: wire.Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.reason, str(self))


class CompilerLink:
    """Keeps a connection to the compiler, and reconnects when it ends. `up` is set once the hello is welcomed.

    `on_update` is called with each batch of the registry's changes, and with each snapshot that the compiler pushes.
    """

    def __init__(
        self,
        endpoint: str,
        key: str | None,
        make_hello: Callable[[], Awaitable[wire.Hello]],
        on_update: Callable[[wire.Changes | wire.Push], Awaitable[None]],
    ) -> None:
        self.up = asyncio.Event()
        self._endpoint, self._curve = endpoint, sockets.Curve.of(key)
        self._make_hello, self._on_update = make_hello, on_update
        self._ids = itertools.count()
        self._pending: dict[int, asyncio.Future[wire.Message | None]] = {}
        self._background = BackgroundTasks()
        self._connect()
        self._background.start(self._stay_connected())

    async def stop(self) -> None:
        await self._background.stop()
        self.up.clear()
        sockets.close(self._socket, self._monitor)

    async def tell(self, message: wire.Message) -> None:
        """Send a message that has no answer. It is dropped if the link is down."""
        if self.up.is_set():
            await self._socket.send(wire.encode(message))

    async def ask(self, question: wire.Resolve | wire.Compile, expected: type[_Answer]) -> _Answer:
        """Send a question and return its answer. Raises `RefusedError` if it is refused, or if no answer comes."""
        question_id, answer = next(self._ids), None
        frame = wire.encode(question.model_copy(update={"id": question_id}))
        if len(frame) > wire.MAX_FRAME:
            raise RefusedError("invalid_grammar", f"the grammar is past the limit of {wire.MAX_FRAME >> 20} MiB")
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                while not self.up.is_set():
                    await self.up.wait()
            self._pending[question_id] = future = asyncio.get_running_loop().create_future()
            try:
                await self._socket.send(frame)
                async with asyncio.timeout(_ANSWER_SECONDS):
                    answer = await future
            finally:
                del self._pending[question_id]
                if future.cancelled():
                    await self.tell(wire.Cancel(id=question_id))
        if isinstance(answer, expected):
            return answer
        if isinstance(answer, wire.Refusal):
            raise RefusedError(answer.reason, answer.message)
        raise RefusedError("compiler_unavailable", "this grammar is new here, and the compiler cannot be reached")

    def _connect(self) -> None:
        self._socket = sockets.open_socket(zmq.DEALER, self._curve)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | sockets.REFUSED
        self._monitor = self._socket.get_monitor_socket(events, f"inproc://monitor-{id(self)}-{next(self._ids)}")
        try:
            self._socket.connect(self._endpoint)
        except zmq.ZMQError as error:
            sockets.close(self._socket, self._monitor)
            raise StartupError(f"cannot connect the link to {self._endpoint}: {error.strerror}") from None

    async def _stay_connected(self) -> None:
        has_warned = False
        while True:
            if parse_monitor_message(await self._monitor.recv_multipart())["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                await self._run_connection()
            if self.up.is_set():
                _log.warning("the compiler is gone; known grammars keep working")
                self.up.clear()
                has_warned = False
                for question_id in self._pending:
                    self._answer(question_id, None)
            else:
                if not has_warned:
                    _log.warning("the compiler did not accept the link; both need the same --link-key and release")
                has_warned = True
                await asyncio.sleep(_CONNECT_SECONDS)
            sockets.close(self._socket, self._monitor)
            self._connect()

    async def _run_connection(self) -> None:
        """Say hello and handle messages, until the connection ends or the hello has gone unanswered."""
        listening = self._background.start(self._listen())
        ending = asyncio.ensure_future(self._monitor.recv_multipart())
        either: list[asyncio.Future[Any]] = [listening, ending]
        try:
            done, _ = await asyncio.wait(either, timeout=_WELCOME_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if not done and self.up.is_set():
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            listening.cancel()
            ending.cancel()

    async def _listen(self) -> None:
        await self._socket.send(wire.encode(await self._make_hello()))
        while True:
            match message := wire.decode(await self._socket.recv_multipart()):
                case wire.Welcome():
                    self.up.set()
                case wire.Changes() | wire.Push():
                    await self._on_update(message)
                case wire.Resolved() | wire.Compiled() | wire.Refusal():
                    self._answer(message.id, message)
                case _ if message:
                    wire.drop(f"'{message.type}' was not expected")

    def _answer(self, question_id: int, answer: wire.Message | None) -> None:
        if (future := self._pending.get(question_id)) and not future.done():
            future.set_result(answer)
