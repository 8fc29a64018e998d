"""Numba's decorator as this project uses it, and the array types that kernels pass around."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Bits = NDArray[np.uint32]
Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

# Numba's casts. To the type checker they give plain ints, as every integer in a kernel is.
int64 = cast(Callable[[Any], int], np.int64)
uint64 = cast(Callable[[Any], int], np.uint64)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(**options: Any) -> Callable[[_Function], _Function]:
    """Compile a function on first use and keep the result on disk. Kernels check no bounds: their callers must."""
    return cast(Callable[[_Function], _Function], numba.njit(cache=True, error_model="numpy", **options))


def bare_kernel(function: _Function) -> _Function:
    """Compile a function that makes no arrays. It counts no references, which would cost more than its own work."""
    return kernel(_nrt=False, no_cfunc_wrapper=True)(function)
