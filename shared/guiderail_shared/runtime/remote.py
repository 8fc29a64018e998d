"""Calls functions in another of a service's processes, over a channel. Either end may call the other.

A call takes its API key and its request's id along, and is cancelled there when it is cancelled here.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from inspect import isawaitable
from typing import Any, NamedTuple

from guiderail_shared.runtime.channel import Channel
from guiderail_shared.runtime.fair_semaphore import CURRENT_CALLER
from guiderail_shared.runtime.logs import REQUEST_ID
from guiderail_shared.runtime.tasks import BackgroundTasks


class _Call(NamedTuple):
    id: int
    name: str
    arguments: tuple[object, ...]
    caller: str
    request_id: str | None


class _Answer(NamedTuple):
    id: int
    value: object  # An exception is raised.


class _Cancel(NamedTuple):
    id: int


class Remote:
    """One end. `offered` has what the other end may call: functions, async or not, and context managers."""

    def __init__(self, channel: Channel, offered: Mapping[str, Callable[..., Any]]) -> None:
        self._channel, self._offered = channel, offered
        self._ids, self._has_ended = itertools.count(), False
        self._answers: dict[int, asyncio.Future[object]] = {}
        self._running: dict[int, asyncio.Task[None]] = {}

    async def call(self, name: str, *arguments: object) -> Any:
        """Call a function there. Raises what it raises, or `EOFError` if that process has ended."""
        call_id = next(self._ids)
        try:
            return await self._ask(call_id, name, arguments)
        except asyncio.CancelledError:
            self._channel.send(_Cancel(call_id))
            raise

    @asynccontextmanager
    async def enter(self, name: str, *arguments: object) -> AsyncIterator[Any]:
        """Enter a context manager there. It is left when this block is, or when this process ends."""
        call_id = next(self._ids)
        try:
            yield await self._ask(call_id, name, arguments)
        finally:
            self._channel.send(_Cancel(call_id))

    async def serve(self) -> None:
        """Take calls and answers, until the other process ends."""
        background = BackgroundTasks()
        try:
            while True:
                match message := await self._channel.receive():
                    case _Call():
                        self._running[message.id] = background.start(self._run(message))
                    case _Answer() if (answer := self._answers.get(message.id)) and not answer.done():
                        answer.set_result(message.value)
                    case _Cancel() if task := self._running.pop(message.id, None):
                        task.cancel()
        except EOFError:
            pass
        finally:
            self._has_ended = True
            for answer in self._answers.values():
                if not answer.done():
                    answer.set_result(EOFError())
            await background.stop()

    async def _ask(self, call_id: int, name: str, arguments: tuple[object, ...]) -> Any:
        if self._has_ended:
            raise EOFError
        self._channel.send(_Call(call_id, name, arguments, CURRENT_CALLER.get(), REQUEST_ID.get()))
        self._answers[call_id] = answer = asyncio.get_running_loop().create_future()
        try:
            value = await answer
        finally:
            del self._answers[call_id]
        if isinstance(value, Exception):
            raise value
        return value

    async def _run(self, call: _Call) -> None:
        CURRENT_CALLER.set(call.caller)
        REQUEST_ID.set(call.request_id)
        try:
            work = self._offered[call.name](*call.arguments)
            if isinstance(work, AbstractAsyncContextManager):
                async with work as value:
                    self._channel.send(_Answer(call.id, value))
                    await asyncio.Future()  # Until it is cancelled.
            else:
                self._channel.send(_Answer(call.id, await work if isawaitable(work) else work))
        except Exception as error:
            self._channel.send(_Answer(call.id, error))
        finally:
            self._running.pop(call.id, None)
