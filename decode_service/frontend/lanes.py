"""Runs a request's blocking work in threads, where API keys and their requests take turns."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import ParamSpec, TypeVar

from guiderail_shared.runtime.fair_semaphore import FairSemaphore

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
