"""Numba's decorator as this project uses it, and the array types that kernels pass around."""

import re
import sys
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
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
_IMPORT = re.compile(r"^from ([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


def kernel(**options: Any) -> Callable[[_Function], _Function]:
    """Compile a function on first use and keep the result on disk. Kernels check no bounds: their callers must."""

    def compile_lazily(function: _Function) -> _Function:
        dispatcher = numba.njit(cache=True, error_model="numpy", **options)(function)
        if dispatcher is not function:  # As it is under NUMBA_DISABLE_JIT.
            # Numba would compare the function's own file alone, though callees and constants are compiled into it.
            dispatcher._cache._cache_file._source_stamp = _stamp(function.__module__)
        return cast(_Function, dispatcher)

    return compile_lazily


def bare_kernel(function: _Function) -> _Function:
    """Compile a function that makes no arrays. It counts no references, which would cost more than its own work."""
    return kernel(_nrt=False, no_cfunc_wrapper=True)(function)


def inline_kernel(function: _Function) -> _Function:
    """Compile a bare kernel into its callers. A call would copy every field of each array that it passes."""
    return kernel(_nrt=False, no_cfunc_wrapper=True, forceinline=True)(function)


@cache
def _stamp(module: str) -> bytes:
    """Hash the source of a module, and of all that it imports, however indirectly, from its package and this one."""
    packages, found = (module.partition(".")[0], __package__), [module]
    for importer in found:
        for parent, members in _IMPORT.findall(_source(importer)):
            for name in (parent, *(f"{parent}.{member}" for member in re.findall(r"\w+", members))):
                if name.partition(".")[0] in packages and name in sys.modules and name not in found:
                    found.append(name)
    return sha256("".join(map(_source, found)).encode()).digest()


@cache
def _source(module: str) -> str:
    return Path(sys.modules[module].__file__ or "").read_text("utf-8")
