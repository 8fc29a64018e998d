"""Keeps the distinct masks in use as the rows of one array. States of any grammar share a row if their masks agree."""

import numpy as np

from guiderail_shared.jit import Bits, Longs, bare_kernel
from guiderail_shared.masks import walk
from guiderail_shared.masks.builder import Mask

_FEWEST_ROWS = 1024
_MASKS_PER_ROW = 3  # What is allowed, what may be sampled, and what ends the value.


class MaskPool:
    """An LRU cache of bitmasks, large enough for all that a step of `rows` rows needs."""

    def __init__(self, tokens: int, rows: int = 0) -> None:
        self.tokens, rows = tokens, max(_MASKS_PER_ROW * rows, _FEWEST_ROWS)
        self.words: Bits = np.zeros((rows, (tokens + 31) // 32), np.uint32)
        self.sizes = [0] * rows  # How many tokens each row allows.
        self.serials: Longs = np.zeros(rows, np.int64)  # How many masks each row has held.
        self.uses: Longs = np.zeros(rows + 1, np.int64)  # When each row was last used, and at the end the time.
        self._rows: dict[tuple[int, bytes], int] = {}
        self._masks: dict[int, Mask] = {}  # Holding a mask keeps its words alive, and so their identity unique.

    def index(self, mask: Mask) -> int:
        """Return a mask's row. When the pool is full, a new mask takes that of the one unused for longest."""
        row = self._rows.get((id(mask.many), mask.few))
        if row is None:
            row = int(self.uses[:-1].argmin())
            if old := self._masks.get(row):
                del self._rows[id(old.many), old.few]
            self._rows[id(mask.many), mask.few], self._masks[row] = row, mask
            walk.fill(self.words[row], mask.many, mask.few)
            self.sizes[row] = int(np.bitwise_count(self.words[row]).sum())
            self.serials[row] += 1
        touch(self.uses, row)
        return row


@bare_kernel
def touch(uses: Longs, row: int) -> None:
    """Make a row the most recently used."""
    uses[-1] += 1
    uses[row] = uses[-1]
