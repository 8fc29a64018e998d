"""The counts that all of a decoder's API processes keep together, in memory that they share.

Each process writes only cells of its own, and reads the sums of all. There is thus no lock for a stuck one to hold.
"""

import mmap
import os
from collections.abc import Iterable
from pathlib import Path

_COLUMNS, _ITEM_BYTES = 3, 8


class Column:
    """An integer for each row, as process `number` of `count` sees it."""

    def __init__(self, cells: memoryview, number: int, count: int) -> None:
        self._cells, self._number, self._count = cells, number, count

    def __getitem__(self, row: int) -> int:
        return sum(self._cells[row * self._count : (row + 1) * self._count])

    def add(self, row: int, amount: int) -> None:
        self._cells[row * self._count + self._number] += amount

    def total(self) -> int:
        return sum(self._cells)

    def rows_in_use(self) -> int:
        return len({place // self._count for place, value in enumerate(self._cells) if value})


class Ledger:
    """Columns of integers, with a row for each of `callers` and one for requests without a key.

    The `count` processes that give the same `path` and callers share them. This one is `number`.
    """

    def __init__(self, callers: Iterable[str], path: Path | None = None, number: int = 0, count: int = 1) -> None:
        self._rows = {caller: row for row, caller in enumerate(("", *callers))}
        length = len(self._rows) * count
        cells = memoryview(_mapped(path, _COLUMNS * length * _ITEM_BYTES)).cast("q")
        self.choices = Column(cells[:length], number, count)  # That run or wait.
        self.requests = Column(cells[length : 2 * length], number, count)  # That are open.
        self.flushes = Column(cells[2 * length :], number, count)  # Of the caller's cached prefixes, so far.

    def row(self, caller: str) -> int:
        return self._rows[caller]


def _mapped(path: Path | None, size: int) -> mmap.mmap:
    if not path:
        return mmap.mmap(-1, size)
    with path.open("a+b") as file:
        os.ftruncate(file.fileno(), size)
        return mmap.mmap(file.fileno(), size)
