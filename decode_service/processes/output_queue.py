"""Queues the engine's outputs for one API request. While they are not read, its choices are paused."""

import asyncio
from collections.abc import Callable, Sequence

from decode_service.engine.messages import EngineRequest, Pause, RequestFailure, RequestOutput

_BACKLOG = 8_192  # Events, tokens and alternatives. Each takes about 100 bytes.


class OutputQueue:
    """A queue with back-pressure. `on_load` hears how many choices the engine is working on, when that changes."""

    def __init__(
        self, requests: Sequence[EngineRequest], send: Callable[[Pause], None], on_load: Callable[[int], None]
    ) -> None:
        self.is_paused = False
        self._owner, self._unfinished, self._backlog = requests[0].owner, len(requests), 0
        self._send, self._on_load = send, on_load
        self._events = asyncio.Queue[RequestOutput | RequestFailure]()

    def put(self, event: RequestOutput | RequestFailure) -> None:
        self._events.put_nowait(event)
        self._backlog += _weight(event)
        if self._backlog > _BACKLOG:
            self.pause(True)

    async def get(self) -> RequestOutput | RequestFailure:
        event = await self._events.get()
        self._backlog -= _weight(event)
        if not self._backlog:
            self.pause(False)
        return event

    def end_choice(self) -> None:
        self._unfinished -= 1
        self._report()

    def pause(self, is_paused: bool) -> None:
        if is_paused != self.is_paused:
            self.is_paused = is_paused
            self._send(Pause(self._owner, is_paused))
            self._report()

    def _report(self) -> None:
        self._on_load(0 if self.is_paused else self._unfinished)


def _weight(event: RequestOutput | RequestFailure) -> int:
    return 1 if isinstance(event, RequestFailure) else 1 + sum(1 + len(token.alternatives) for token in event.tokens)
