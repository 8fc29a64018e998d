"""Keeps a pool of compile workers. One that overruns its time, or dies, costs only the job that it held."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar, cast

from compiler_service import limits
from compiler_service.compile.jobs import CompileJob, CompileResult
from compiler_service.errors import GrammarError
from compiler_service.workers.vocabularies import SentVocabularies
from guiderail_shared.runtime.child import ChildProcess
from guiderail_shared.runtime.fair_semaphore import FairSemaphore
from guiderail_shared.runtime.tasks import BackgroundTasks

_GROW_AFTER_SECONDS = 0.5  # Seconds that a job waits for a busy worker before another is started.
_GRACE_SECONDS = 1  # Seconds left to a job that nobody waits for. Replacing its worker would take longer.
_Result = TypeVar("_Result")


class WorkerLostError(RuntimeError):
    """A worker died or could not start, so the same job may succeed if it is tried again."""

    def __init__(self) -> None:
        super().__init__("a compile worker ended unexpectedly")


class WorkerPool:
    """Runs jobs in worker processes. It starts with one, and grows to `most` as jobs wait.

    API keys take turns, and a key that holds a worker leaves the last one to the others.
    """

    def __init__(self, most: int, seconds: float = limits.WORKER_SECONDS) -> None:
        self._most = most
        self._seconds = seconds
        self._semaphore = FairSemaphore(most, reserve=1)
        self._children: dict[ChildProcess, SentVocabularies] = {}
        self._idle: asyncio.LifoQueue[ChildProcess] = asyncio.LifoQueue()
        self._background = BackgroundTasks()
        self._starting: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Start one more worker, and wait until it is ready."""
        child = await ChildProcess.start("compiler_service.workers.process", {"OPENBLAS_NUM_THREADS": "1"})
        self._children[child] = SentVocabularies()
        try:
            await child.receive()
        except EOFError:
            await self._discard(child)
            raise WorkerLostError from None
        self._idle.put_nowait(child)

    async def stop(self) -> None:
        await self._background.stop()
        await asyncio.gather(*map(self._discard, list(self._children)))

    async def run(self, job: CompileJob) -> CompileResult:
        """Compile in a worker. Raises `GrammarError`, for a job past its time too, or `WorkerLostError`."""
        return cast(CompileResult, await self._submit(job))

    async def call(self, function: Callable[..., _Result], *arguments: object) -> _Result:
        """Run a module's function in a worker, under the same limits as a compile."""
        return cast(_Result, await self._submit(partial(function, *arguments)))

    async def _submit(self, job: CompileJob | Callable[[], object]) -> object:
        async with self._semaphore.take():
            child = await self._acquire()
            child.send(self._children[child].pack(job) if isinstance(job, CompileJob) else job)
            outcome = asyncio.create_task(self._outcome(child))
            try:
                result = await asyncio.shield(outcome)
            except asyncio.CancelledError:
                self._background.start(_cancel_after_grace(outcome))
                raise
        if isinstance(result, Exception):
            raise result
        return result

    async def _outcome(self, child: ChildProcess) -> object:
        """Wait for a worker's answer, and put the worker back. One that is late or dead is discarded."""
        try:
            async with asyncio.timeout(self._seconds):
                outcome: object = await child.receive()
        except BaseException as error:
            await self._discard(child)
            if isinstance(error, TimeoutError):
                return GrammarError(f"the grammar is past the limit of {self._seconds:g} seconds to compile")
            if isinstance(error, EOFError):
                return WorkerLostError()
            raise
        self._idle.put_nowait(child)
        return outcome

    async def _acquire(self) -> ChildProcess:
        """Take an idle worker, starting another if the wait is long."""
        starting = None
        while True:
            try:
                async with asyncio.timeout(_GROW_AFTER_SECONDS):
                    child = await self._idle.get()
            except TimeoutError:
                if starting and starting.done() and starting.exception() and not self._children:
                    raise WorkerLostError from None
                if len(self._children) < self._most and (self._starting is None or self._starting.done()):
                    self._starting = self._background.start(self.start())
                starting = self._starting
                continue
            if child.is_alive:
                return child
            await self._discard(child)

    async def _discard(self, child: ChildProcess) -> None:
        self._children.pop(child, None)
        await child.kill()


async def _cancel_after_grace(job: asyncio.Task[Any]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(_GRACE_SECONDS):
            await job
