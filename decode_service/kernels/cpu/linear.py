"""Ways to multiply rows by a weight matrix, and the start-up race that picks one.

They differ severalfold, and which is fastest depends on the processor. Each lays its weights out in its own way, so one
is chosen for the whole model.
"""

import math
import statistics
import time
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from decode_service.kernels.cpu import widening

_RACE_ROWS = (1, 8, 32, 128)
_RACE_BYTES = 48 << 20  # Enough weights to overflow a cache, as a whole model does.
_WIDENING_HANDICAP = 0.7  # It needs half of the memory, so noise in the race must not rule it out.


class Linear(Protocol):
    def __init__(self, weight: Tensor) -> None: ...

    def __call__(self, x: Tensor) -> Tensor:
        """`x @ weight.T` in float32, contiguous."""


class Transposed:
    """With few rows, BLAS does `weight @ x.T` up to three times faster than `F.linear`."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight.float()

    def __call__(self, x: Tensor) -> Tensor:
        return (self._weight @ x.T).T.contiguous()


class OneDnn:
    """oneDNN, with the weights put into its blocked layout once."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight.float(), 32)

    def __call__(self, x: Tensor) -> Tensor:
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, self._weight, None, "none", [], "")
        return product


class Widening:
    """For bfloat16 checkpoints only."""

    def __init__(self, weight: Tensor) -> None:
        self._outputs = len(weight)
        self._panels = widening.pack(weight)

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(len(x), len(self._panels) * widening.PANEL)
        widening.multiply(x.numpy(), self._panels, out.numpy(), torch.get_num_threads())
        return out if out.shape[1] == self._outputs else out[:, : self._outputs].contiguous()


def candidates(dtype: torch.dtype) -> list[type[Linear]]:
    usable: dict[type[Linear], bool] = {
        Transposed: True,
        OneDnn: torch.backends.mkldnn.is_available(),
        Widening: dtype == torch.bfloat16,
    }
    return [kind for kind, works in usable.items() if works]


def fastest(weight: Tensor) -> type[Linear]:
    """The way with the best geometric mean time, over small and large steps, on matrices like this one."""
    weight = weight[: max(_RACE_BYTES // weight[0].nbytes, 1)]
    copies = min(math.ceil(_RACE_BYTES / weight.nbytes), 16)

    def score(kind: type[Linear]) -> float:
        layers = [kind(weight.clone()) for _ in range(copies)]
        times = [best_time(layers, torch.ones(rows, weight.shape[1])) for rows in _RACE_ROWS]
        return statistics.geometric_mean(times) * (_WIDENING_HANDICAP if kind is Widening else 1)

    return min(candidates(weight.dtype), key=score)


def best_time(layers: Sequence[Linear], x: Tensor, repeats: int = 3) -> float:
    best = math.inf
    for _ in range(repeats):
        start = time.perf_counter()
        for layer in layers:
            layer(x)
        best = min(best, time.perf_counter() - start)
    return best
