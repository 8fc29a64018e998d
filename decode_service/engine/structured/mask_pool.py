"""Keeps the distinct masks in use as the rows of one array. States of any grammar share a row if their masks agree."""

from collections import OrderedDict

import numpy as np

from guiderail_shared.jit import Bits
from guiderail_shared.masks import walk
from guiderail_shared.masks.builder import Mask

_FEWEST_ROWS = 1024


class MaskPool:
    """An LRU cache of bitmasks, large enough for a step of `rows` rows, each of which may need two."""

    def __init__(self, tokens: int, rows: int = 0) -> None:
        self.tokens, rows = tokens, max(2 * rows, _FEWEST_ROWS)
        self.words: Bits = np.zeros((rows, (tokens + 31) // 32), np.uint32)
        self.sizes = [0] * rows  # How many tokens each row allows.
        self.serials = np.zeros(rows, np.int64)  # How many masks each row has held.
        # Holding a mask keeps its words alive, and so their identity unique.
        self._rows: OrderedDict[tuple[int, bytes], tuple[int, Mask]] = OrderedDict()

    def index(self, mask: Mask) -> int:
        """Return a mask's row. When the pool is full, a new mask takes that of the one unused for longest."""
        key = id(mask.many), mask.few
        if key in self._rows:
            self._rows.move_to_end(key)
        else:
            index = len(self._rows) if len(self._rows) < len(self.sizes) else self._rows.popitem(last=False)[1][0]
            walk.fill(self.words[index], mask.many, mask.few)
            self.sizes[index] = int(np.bitwise_count(self.words[index]).sum())
            self.serials[index] += 1
            self._rows[key] = index, mask
        return self._rows[key][0]
