"""The API process's handle on the engine, which runs in processes of its own so that HTTP never holds up a step."""

import asyncio
import itertools
import logging
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from tempfile import TemporaryDirectory
from typing import Any, Self

from decode_service.config import Capacity
from decode_service.engine.messages import Abort, EngineReady, EngineRequest, RequestFailure, StepOutput
from decode_service.processes.output_queue import OutputQueue
from decode_service.startup.setup import RankSetup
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

    When any rank ends, all requests fail and `failure` says why.
    """

    def __init__(self, ranks: Sequence[ChildProcess], folder: str, on_report: Callable[[StepOutput], None]) -> None:
        self.ids = itertools.count()
        self.failure: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._ranks, self._child, self._folder = ranks, ranks[0], folder
        self._on_report = on_report
        self._ready: asyncio.Future[EngineReady] = asyncio.get_running_loop().create_future()
        self._queues: dict[int, OutputQueue] = {}
        self._background = BackgroundTasks()
        self._steps = 0

    @classmethod
    @asynccontextmanager
    async def start(cls, ranks: int, on_report: Callable[[StepOutput], None]) -> AsyncIterator[Self]:
        """Start a process for each rank, and kill them when the block is left."""
        async with AsyncExitStack() as stack:
            folder, children = stack.enter_context(TemporaryDirectory(prefix="guiderail-")), list[ChildProcess]()
            for _ in range(ranks):
                children.append(await ChildProcess.start("decode_service.processes.rank", _ENVIRONMENT))
                stack.push_async_callback(children[-1].kill)
            client = cls(children, folder, on_report)
            stack.push_async_callback(client._background.stop)
            yield client

    @property
    def is_alive(self) -> bool:
        return not self.failure.done()

    async def load(self, setup: RankSetup) -> Capacity:
        """Have the ranks load the model, and wait until the engine is ready. Raises `StartupError`."""
        for rank, child in enumerate(self._ranks):
            child.send(setup._replace(rank=rank, rendezvous=f"{self._folder}/ranks"))
            self._background.start(self._listen(rank))
        outcomes: list[asyncio.Future[Any]] = [self._ready, self.failure]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if not self.is_alive:
            raise StartupError(self.failure.result())
        capacity, description = self._ready.result()
        _log.info("%s; KV pool: %d tokens", description, capacity.slots)
        self._background.start(self._watch())
        return capacity

    @contextmanager
    def running(self, requests: Sequence[EngineRequest], on_load: Callable[[int], None]) -> Iterator[OutputQueue]:
        """Submit the choices of one API request. Any that are unfinished when the block is left are aborted."""
        queue = OutputQueue(requests, self._child.send, on_load)
        self._queues |= {request.id: queue for request in requests}
        if self.is_alive:
            self._child.send(requests)
        else:
            self._fail_all()
        try:
            yield queue
        finally:
            for request in requests:
                self.abort(request.id)
            queue.pause(False)

    def abort(self, request_id: int) -> None:
        if queue := self._queues.pop(request_id, None):
            queue.end_choice()
            self._child.send(Abort(request_id))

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
            if self.is_alive:
                when = "" if self._ready.done() else " while it was loading the model; it may be out of memory"
                self.failure.set_result(reason or f"{name} has ended{when}")
            self._fail_all()

    async def _watch(self) -> None:
        """Fail the service if the engine has work and stops finishing steps."""
        while self.is_alive:
            steps, had_work = self._steps, not all(queue.is_paused for queue in self._queues.values())
            await asyncio.sleep(_STALL_SECONDS)
            if had_work and steps == self._steps and self.is_alive:
                self.failure.set_result(f"the engine has finished no step in {_STALL_SECONDS} seconds")
                self._fail_all()

    def _dispatch(self, report: StepOutput) -> None:
        self._steps += 1
        self._on_report(report)
        for event in report.events:
            if queue := self._queues.get(event.id):
                queue.put(event)
                if isinstance(event, RequestFailure) or event.finish:
                    self._queues.pop(event.id).end_choice()

    def _fail_all(self) -> None:
        while self._queues:
            request_id, queue = self._queues.popitem()
            queue.put(RequestFailure(request_id, "the engine has ended"))
