"""Shares a kernel's tasks among its threads by work stealing: each does its own run, and then helps with the others'.

An even split would go at the pace of the slowest core, and cores differ: one may share its hardware with another
machine's, or be interrupted by the API process.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from decode_service.kernels.cpu.simd import emit_address
from guiderail_shared.jit import kernel

_LINE = 16  # A run has a cache line or two to itself, for its next task and its end.


@kernel()
def split_tasks(tasks: int, threads: int) -> NDArray[np.int64]:
    """Give each thread an even run of the tasks, as its next task and its end."""
    runs = np.zeros((threads, _LINE), np.int64)
    for thread in range(threads):
        runs[thread, 0], runs[thread, 1] = tasks * thread // threads, tasks * (thread + 1) // threads
    return runs


@kernel()
def claim_task(runs: NDArray[np.int64], thread: int) -> int:
    """Take a task that no other thread has, or return -1 if none is left."""
    for turn in range(len(runs)):
        run = (np.int64(thread) + turn) % len(runs)
        task: int = _fetch_and_increment(runs, run * _LINE)
        if task < runs[run, 1]:
            return task
    return -1


@intrinsic
def _fetch_and_increment(_: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        address = emit_address(context, builder, array, *arguments)
        return builder.atomic_rmw("add", address, arguments[1].type(1), "monotonic")

    return types.int64(array, types.int64), generate
