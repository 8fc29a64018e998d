"""Samples the memory of a server's processes while a benchmark runs."""

import threading
from contextlib import suppress
from typing import Self

import psutil


class PeakMemory:
    """The largest sum of resident sets. Pages that the processes share are counted for each, so it errs high."""

    def __init__(self, pid: int | None) -> None:
        self.bytes = 0
        self._root = None if pid is None else psutil.Process(pid)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _sample(self) -> None:
        while self._root is not None and not self._done.wait(1):
            with suppress(psutil.NoSuchProcess):
                family = [self._root, *self._root.children(recursive=True)]
                self.bytes = max(self.bytes, sum(process.memory_info().rss for process in family))
