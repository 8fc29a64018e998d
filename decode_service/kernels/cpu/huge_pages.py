"""Keeps packed weights in huge pages. A step of few rows reads each weight once, and small pages slow that by a tenth.

NumPy asks Linux for huge pages for any large array, but a small model's matrices are each smaller than one. They are
therefore laid end to end in slabs. A slab takes memory only as it fills, and is freed with the last of its matrices.
"""

import numpy as np

from guiderail_shared.jit import Ints

_SLAB_WORDS, _LINE_WORDS = 16 << 20, 16


class Slabs:
    """Hands out the words of one slab after another."""

    def __init__(self) -> None:
        self._free: Ints = np.empty(0, np.int32)

    def copy(self, words: Ints) -> Ints:
        """Copy an array into a slab, from the start of a cache line."""
        if len(self._free) < words.size + _LINE_WORDS:
            self._free = np.empty(max(words.size + _LINE_WORDS, _SLAB_WORDS), np.int32)
        first = -self._free.ctypes.data // self._free.itemsize % _LINE_WORDS
        kept, self._free = self._free[first : first + words.size].reshape(words.shape), self._free[first + words.size :]
        kept[...] = words
        return kept
