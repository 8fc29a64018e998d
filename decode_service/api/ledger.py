"""The counts that all of a decoder's API processes keep together, in memory that they share."""

import fcntl
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

_COLUMNS, _ITEM_BYTES = 3, 8


class Ledger:
    """Columns of integers, with a row for each of `callers` and one for requests without a key.

    Processes that give the same `path` and callers share them. A `with` block holds them against the others, and so
    must not wait for anything.
    """

    def __init__(self, callers: Iterable[str], path: Path | None = None) -> None:
        self._rows = {caller: row for row, caller in enumerate(("", *callers))}
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600) if path else -1
        rows = len(self._rows)
        if path:
            os.ftruncate(self._file, _COLUMNS * rows * _ITEM_BYTES)
        cells = memoryview(mmap.mmap(self._file, _COLUMNS * rows * _ITEM_BYTES)).cast("q")
        self.choices = cells[:rows]  # That run or wait.
        self.requests = cells[rows : 2 * rows]  # That are open.
        self.flushes = cells[2 * rows :]  # Of the caller's cached prefixes, so far.

    def row(self, caller: str) -> int:
        return self._rows[caller]

    def __enter__(self) -> None:
        if self._file >= 0:
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        if self._file >= 0:
            fcntl.flock(self._file, fcntl.LOCK_UN)
