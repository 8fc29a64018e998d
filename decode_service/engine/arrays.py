"""Makes the arrays that the engine's Python and its kernels share, and hashes the keys of tables kept in them."""

import mmap
import sys
from contextlib import suppress
from functools import cache
from math import prod
from typing import Any, get_type_hints

import numpy as np
from numpy.typing import DTypeLike, NDArray

from guiderail_shared.jit import Bits, bare_kernel, int64, uint64

# An array of records, and one of them. A named tuple declares the fields, which a kernel reads and writes by name.
Records = NDArray[Any]
Record = Any

_MOST_DENSE_BYTES = 64 << 20
_SPREAD, _SCRAMBLE = uint64(0x9E3779B97F4A7C15), uint64(0xD6E8FEB86659FD93)


@cache
def record_type(fields: type) -> np.dtype[Any]:
    """Return the NumPy type whose records have the fields of a named tuple."""
    return np.dtype(list(get_type_hints(fields).items()), align=True)


def lazy_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Make an array of zeros that takes memory only where it is written.

    Huge pages make scattered reads quicker. A large table gets none, since its rows are mostly empty.
    """
    memory = mmap.mmap(-1, prod(shape) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE)
    if sys.platform == "linux" and len(memory) <= _MOST_DENSE_BYTES:
        with suppress(OSError):  # The kernel may be built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(shape)


@bare_kernel
def mix(key: int, value: int) -> int:
    """Hash a value into a key."""
    product = (uint64(key) ^ uint64(value) * _SPREAD) * _SCRAMBLE
    return int64(product ^ product >> uint64(32))


@bare_kernel
def has_bit(words: Bits, token: int) -> bool:
    return bool(words[token >> 5] >> (token & 31) & 1)
