"""Runs a request's blocking work: on the event loop if it is small, or else in threads, where API keys take turns.

The way to a thread and back costs more than most requests' work. Work is measured by the bytes of its input.

Small work still waits for the event loop's next turn. Requests that arrived together then go through each stage
together, while its code is in the processor's caches. One at a time through all stages, they take twice as long.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import NamedTuple, ParamSpec, TypeVar

from guiderail_shared.runtime.fair_semaphore import FairSemaphore

SMALL_WORK = 8 << 10  # So much text holds up the event loop for about 2 ms, while it is tokenized.

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class ThreadLane:
    """A pool of threads for blocking work, shared fairly.

    Work that was cancelled holds its thread until it ends, so the memory that it takes stays bounded too.
    """

    def __init__(self, threads: int) -> None:
        self._pool, self._semaphore = ThreadPoolExecutor(threads), FairSemaphore(threads)

    async def run(
        self, work: Callable[_Arguments, _Result], *arguments: _Arguments.args, **options: _Arguments.kwargs
    ) -> _Result:
        async with self._semaphore.take():
            call = partial(work, *arguments, **options)
            return await asyncio.get_running_loop().run_in_executor(self._pool, copy_context().run, call)


class Lane(NamedTuple):
    """Where to run work on an input of `size` bytes."""

    threads: ThreadLane
    size: int

    def with_more(self, size: int) -> "Lane":
        """Return the lane for work that reads so many more bytes."""
        return Lane(self.threads, self.size + size)

    async def run(
        self, work: Callable[_Arguments, _Result], *arguments: _Arguments.args, **options: _Arguments.kwargs
    ) -> _Result:
        if self.size <= SMALL_WORK:
            await asyncio.sleep(0)
            return work(*arguments, **options)
        return await self.threads.run(work, *arguments, **options)
