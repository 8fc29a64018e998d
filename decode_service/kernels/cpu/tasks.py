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
from guiderail_shared.jit import Ints, kernel

_LINE = 16  # A run has a cache line or two to itself, for its next task and its end.


@kernel()
def row_blocks(ends: Ints, most_rows: int) -> NDArray[np.int64]:
    """Cut the rows of each group into even blocks. A block is its first row, its count of rows, and its group."""
    blocks, found, start = np.empty((len(ends) + ends[-1] // most_rows, 3), np.int64), 0, np.int64(0)
    for group, end in enumerate(ends):
        parts = -((start - end) // most_rows)
        for part in range(parts):
            first, last = (end - start) * part // parts, (end - start) * (part + 1) // parts
            blocks[found, 0], blocks[found, 1], blocks[found, 2] = start + first, last - first, group
            found += 1
        start = np.int64(end)
    return blocks[:found]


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
