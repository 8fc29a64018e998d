"""The API process's handle on the engine, which runs in a process of its own so that HTTP never holds up a step."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tokenizers import Tokenizer

from decode_service.engine.messages import Abort, Capacity, Failure, Mechanisms, Progress, Report, Request
from decode_service.model.checkpoint import Checkpoint
from shared.child import Child
from shared.serving import StartupError
from shared.tasks import Background
from shared.vocabulary import Vocabulary

Events = asyncio.Queue[Progress | Failure]

_log = logging.getLogger(__name__)


class Setup(NamedTuple):
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    capacity: Capacity
    mechanisms: Mechanisms
    tokenizer: Tokenizer


class EngineClient:
    def __init__(self, child: Child, on_report: Callable[[Report], None]) -> None:
        self.ids = itertools.count()
        self.is_alive = False
        self._child = child
        self._on_report = on_report
        self._listeners: dict[int, Events] = {}
        self._background = Background()

    async def load(self, setup: Setup) -> None:
        self._child.send(setup)
        try:
            outcome = await self._child.receive()
        except EOFError:
            raise StartupError("the engine ended while it was loading the model; it may be out of memory") from None
        if isinstance(outcome, StartupError):
            raise outcome
        _log.info("matrix products: %s; KV pool: %d tokens", outcome, setup.capacity.slots)
        self.is_alive = True
        self._background.start(self._listen())

    async def stop(self) -> None:
        await self._background.stop()
        await self._child.kill()

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[Events]:
        """Submit requests. Those that are unfinished when the block is left, for any reason, are aborted."""
        events = Events()
        self._listeners |= {request.id: events for request in requests}
        if self.is_alive:
            self._child.send(requests)
        else:
            self._fail_all()
        try:
            yield events
        finally:
            for request in requests:
                self.abort(request.id)

    def abort(self, request_id: int) -> None:
        if self._listeners.pop(request_id, None):
            self._child.send(Abort(request_id))

    async def _listen(self) -> None:
        try:
            while True:
                report: Report = await self._child.receive()
                self._on_report(report)
                for event in report.events:
                    if listener := self._listeners.get(event.id):
                        listener.put_nowait(event)
                        if isinstance(event, Failure) or event.finish:
                            del self._listeners[event.id]
        except EOFError:
            _log.error("the engine has ended; restart the decode service")
        finally:
            self.is_alive = False
            self._fail_all()

    def _fail_all(self) -> None:
        while self._listeners:
            request_id, listener = self._listeners.popitem()
            listener.put_nowait(Failure(request_id, "the engine has ended"))
