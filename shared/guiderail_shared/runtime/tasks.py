"""Background tasks and single-flight calls, two patterns of asyncio that both services use."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

_Result = TypeVar("_Result")
_log = logging.getLogger(__name__)


class BackgroundTasks:
    """Holds tasks that nobody awaits. One that fails is logged, and the others go on."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _finished(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            _log.error("a background task failed", exc_info=task.exception())


class SingleFlight(Generic[_Result]):
    """Lets callers who ask for one key at the same time share one run. It is cancelled when all of them have been."""

    def __init__(self) -> None:
        self._runs: dict[str, asyncio.Task[_Result]] = {}
        self._callers = Counter[str]()

    async def run(self, key: str, work: Callable[[], Coroutine[Any, Any, _Result]]) -> _Result:
        if key not in self._runs:
            self._runs[key] = asyncio.create_task(work())
        self._callers[key] += 1
        try:
            return await asyncio.shield(self._runs[key])
        finally:
            self._callers[key] -= 1
            if not self._callers[key]:
                del self._callers[key]
                self._runs.pop(key).cancel()
