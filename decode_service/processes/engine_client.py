"""An API process's handle on the engine, which runs in processes of its own so that HTTP never holds up a step."""

import asyncio
import itertools
import logging
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from tempfile import TemporaryDirectory
from typing import Any, Self

from decode_service.engine.messages import (
    Abort,
    EngineReady,
    EngineRequest,
    Pause,
    RequestFailure,
    RequestOutput,
    StepOutput,
)
from decode_service.processes.errors import EngineDeadError, GenerationError
from decode_service.processes.output_queue import OutputQueue
from decode_service.processes.request_codec import EncodedRequest, RequestEncoder
from decode_service.startup.setup import RankSetup
from guiderail_shared.runtime.channel import Channel
from guiderail_shared.runtime.child import ChildProcess
from guiderail_shared.runtime.errors import StartupError
from guiderail_shared.runtime.tasks import BackgroundTasks

_ENVIRONMENT = {
    # By default an idle OpenMP thread spins for milliseconds. If another program takes a core, two of the engine's
    # threads share another, and each of a step's hundreds of barriers then lasts that long.
    "GOMP_SPINCOUNT": "3000",
    # Torch then asks for huge pages. Faulting in a step's activations and logits 4 KiB at a time costs about 5%.
    "THP_MEM_ALLOC_ENABLE": "1",
    # The ranks are on one machine, and must not listen beyond it.
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_STALL_SECONDS = 300  # An engine that has work, and for this long finishes no step, is taken for dead.
_log = logging.getLogger(__name__)


class EngineClient:
    """Sends requests to the engine, and hands its outputs to their queues.

    `ranks` are the channels to the engine's ranks, or to the first alone. The process is number `index` of `count` that
    share the engine. When any rank ends, all requests fail and `failure` says why.
    """

    def __init__(
        self,
        ranks: Sequence[Channel],
        on_report: Callable[[StepOutput], None] | None = None,
        *,
        index: int = 0,
        count: int = 1,
        folder: str = "",
    ) -> None:
        self.ids = itertools.count(index, count)  # By its id, the engine knows whose a request is.
        self._loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[str] = self._loop.create_future()
        self._ranks, self._folder, self._on_report = ranks, folder, on_report
        self._ready: asyncio.Future[EngineReady] = self._loop.create_future()
        self._queues: dict[int, OutputQueue] = {}
        self._encoder, self._outbox = RequestEncoder(), list[Abort | Pause | EncodedRequest]()
        self._background = BackgroundTasks()
        self._steps = 0

    @classmethod
    @asynccontextmanager
    async def start(
        cls, ranks: int, on_report: Callable[[StepOutput], None], others: Sequence[socket.socket] = ()
    ) -> AsyncIterator[Self]:
        """Start a process for each rank, and kill them when the block is left.

        `others` are the engine's ends of its sockets to any further API processes.
        """
        async with AsyncExitStack() as stack:
            folder, channels = stack.enter_context(TemporaryDirectory(prefix="guiderail-")), list[Channel]()
            for rank in range(ranks):
                child = await ChildProcess.start("decode_service.processes.rank", _ENVIRONMENT, () if rank else others)
                stack.push_async_callback(child.kill)
                channels.append(child.channel)
            client = cls(channels, on_report, count=1 + len(others), folder=folder)
            stack.push_async_callback(client.stop)
            yield client

    @property
    def is_alive(self) -> bool:
        return not self.failure.done()

    async def load(self, setup: RankSetup) -> EngineReady:
        """Have the ranks load the model, and wait until the engine is ready. Raises `StartupError`."""
        for rank, channel in enumerate(self._ranks):
            channel.send(setup._replace(rank=rank, rendezvous=f"{self._folder}/ranks"))
        ready = await self.join()
        _log.info("%s; KV pool: %d tokens", ready.description, ready.capacity.slots)
        return ready

    async def join(self) -> EngineReady:
        """Start listening, and wait until the engine is ready. Raises `StartupError`."""
        for rank in range(len(self._ranks)):
            self._background.start(self._listen(rank))
        outcomes: list[asyncio.Future[Any]] = [self._ready, self.failure]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not self.is_alive:
            raise StartupError(self.failure.result())
        self._background.start(self._watch())
        return self._ready.result()

    def fail(self, reason: str) -> None:
        """Take the engine for dead, and fail all requests. The first reason stands."""
        if self.is_alive:
            self.failure.set_result(reason)
        self._fail_all()

    async def stop(self) -> None:
        await self._background.stop()

    @contextmanager
    def running(
        self,
        requests: Sequence[EngineRequest],
        on_load: Callable[[int], None],
        on_output: Callable[[RequestOutput], None] | None = None,
        *,
        is_urgent: bool = True,
    ) -> Iterator[OutputQueue]:
        """Submit the choices of one API request. Any that are unfinished when the block is left are aborted.

        `OutputQueue` explains the arguments.
        """
        queue = OutputQueue(requests, self._send, on_load, on_output, is_urgent=is_urgent)
        try:
            for request in requests:
                self._queues[request.id] = queue
                self._send(self._encoder.encode(request))
            if not self.is_alive:
                self._fail_all()
            yield queue
        finally:
            for request in requests:
                self.abort(request.id)
            queue.pause(False)

    def abort(self, request_id: int) -> None:
        if queue := self._queues.pop(request_id, None):
            queue.end_choice()
            self._send(Abort(request_id))

    def _send(self, message: Abort | Pause | EncodedRequest) -> None:
        """Send a message, in one write with all others of this turn of the event loop."""
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(message)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        self._ranks[0].send(messages)

    async def _listen(self, rank: int) -> None:
        name = f"rank {rank} of the engine" if len(self._ranks) > 1 else "the engine"
        reason = None
        try:
            while not isinstance(message := await self._ranks[rank].receive(), StartupError):
                if isinstance(message, EngineReady):
                    self._ready.set_result(message)
                else:
                    self._dispatch(message)
            reason = str(message)
        except EOFError:
            pass
        finally:
            when = "" if self._ready.done() else " while it was loading the model; it may be out of memory"
            self.fail(reason or f"{name} has ended{when}")

    async def _watch(self) -> None:
        """Fail the service if the engine has work and stops finishing steps."""
        while self.is_alive:
            steps, had_work = self._steps, not all(queue.is_paused for queue in self._queues.values())
            await asyncio.sleep(_STALL_SECONDS)
            if had_work and steps == self._steps:
                self.fail(f"the engine has finished no step in {_STALL_SECONDS} seconds")

    def _dispatch(self, report: StepOutput) -> None:
        self._steps += 1
        if self._on_report:
            self._on_report(report)
        for event in report.events:
            if not (queue := self._queues.get(event.id)):
                continue
            if isinstance(event, RequestFailure):
                queue.fail(GenerationError(event.message))
            else:
                queue.put(event)
            if isinstance(event, RequestFailure) or event.finish:
                self._queues.pop(event.id).end_choice()

    def _fail_all(self) -> None:
        while self._queues:
            self._queues.popitem()[1].fail(EngineDeadError("the engine has ended"))
