"""The decoder's end of the link. It says hello on each new connection, takes pushes, and asks questions."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import zmq
from zmq.utils.monitor import parse_monitor_message

from shared import wire
from shared.serving import StartupError
from shared.tasks import Background

_CONNECT_SECONDS = 1  # A question waits this long for a link that is just coming up.
_ANSWER_SECONDS = 120
_Answer = TypeVar("_Answer", wire.Resolved, wire.Compiled)
_log = logging.getLogger(__name__)


class RefusedError(Exception):
    def __init__(self, reason: wire.Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Link:
    def __init__(
        self, endpoint: str, hello: Callable[[], Awaitable[wire.Hello]], on_push: Callable[[wire.Push], Awaitable[None]]
    ) -> None:
        self.up = asyncio.Event()
        self._hello = hello
        self._on_push = on_push
        self._ids = itertools.count()
        self._questions: dict[int, asyncio.Future[wire.Message | None]] = {}
        self._background = Background()
        self._socket = wire.open_socket(zmq.DEALER)
        self._monitor = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        try:
            self._socket.connect(endpoint)
        except zmq.ZMQError as error:
            self._close()
            raise StartupError(f"cannot connect the link to {endpoint}: {error.strerror}") from None
        self._background.start(self._watch())
        self._background.start(self._listen())

    async def stop(self) -> None:
        await self._background.stop()
        self._close()

    async def ask(self, question: wire.Resolve | wire.Compile, expected: type[_Answer]) -> _Answer:
        number, answer = next(self._ids), None
        with suppress(TimeoutError):
            await asyncio.wait_for(self.up.wait(), _CONNECT_SECONDS)
            self._questions[number] = future = asyncio.get_running_loop().create_future()
            try:
                await self._socket.send(wire.encode(question.model_copy(update={"id": number})))
                answer = await asyncio.wait_for(future, _ANSWER_SECONDS)
            finally:
                del self._questions[number]
                if future.cancelled() and not self._socket.closed:
                    await self._socket.send(wire.encode(wire.Cancel(id=number)))
        if isinstance(answer, expected):
            return answer
        if isinstance(answer, wire.Refusal):
            raise RefusedError(answer.reason, answer.message)
        raise RefusedError("compiler_unavailable", "this grammar is new here, and the compiler cannot be reached")

    def _close(self) -> None:
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()

    async def _watch(self) -> None:
        while True:
            event = parse_monitor_message(await self._monitor.recv_multipart())["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                await self._socket.send(wire.encode(await self._hello()))
            elif self.up.is_set():
                _log.warning("the compiler is gone; known grammars keep working")
                self.up.clear()
                for number in self._questions:
                    self._answer(number, None)

    async def _listen(self) -> None:
        while True:
            try:
                message = wire.decode(b"".join(await self._socket.recv_multipart()))
            except ValueError as error:
                _log.warning("dropped a frame from the link: %s", str(error).partition("\n")[0])
                continue
            match message:
                case wire.Welcome():
                    self.up.set()
                case wire.Push():
                    self._background.start(self._take(message))
                case wire.Resolved() | wire.Compiled() | wire.Refusal():
                    self._answer(message.id, message)

    async def _take(self, push: wire.Push) -> None:
        await self._on_push(push)
        await self._socket.send(wire.encode(wire.Ack(sequence=push.version.sequence)))

    def _answer(self, number: int, answer: wire.Message | None) -> None:
        if (future := self._questions.get(number)) and not future.done():
            future.set_result(answer)
