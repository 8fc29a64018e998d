"""Holds the states of a model's recurrent layers, and the rings of inputs that no state has taken in yet.

`engine/cache/states.py` decides what each of them holds.
"""

from math import prod

import numpy as np
import torch

from decode_service.batch import NO_STATE, RING, ForwardBatch, Scan
from decode_service.kernels.interface import Kernels
from guiderail_shared.jit import Ints

_NO_MATRIX = (0, 0, 0)
_FIELDS = len(Scan._fields)


class StateLayer:
    """One layer's part of every state and of every ring.

    A state is the last inputs of a convolution, its *tail*, and for a delta rule also a matrix for each head.
    """

    def __init__(self, kernels: Kernels, channels: int, taps: int, matrix: tuple[int, int, int]) -> None:
        self._kernels, self._tail, self._ring, self._matrix = kernels, (taps - 1, channels), (RING, channels), matrix
        itemsize = kernels.activation_dtype.itemsize
        self.state_bytes, self.ring_bytes = prod(self._tail) * itemsize + 4 * prod(matrix), prod(self._ring) * itemsize
        self.allocate(1, 1)

    def allocate(self, states: int, rings: int) -> None:
        device, dtype = self._kernels.device, self._kernels.activation_dtype
        self.tails = torch.empty(states, *self._tail, dtype=dtype, device=device)
        self.rings = torch.empty(rings, *self._ring, dtype=dtype, device=device)
        self.matrices = torch.empty(states, *self._matrix, dtype=torch.float32, device=device)


class StatePool:
    """The recurrent layers of one rank. Most models have none."""

    def __init__(self, kernels: Kernels) -> None:
        self.layers: list[StateLayer] = []
        self._kernels, self._rings = kernels, 1

    @property
    def bytes_per_state(self) -> int:
        return sum(layer.state_bytes for layer in self.layers)

    @property
    def bytes_per_ring(self) -> int:
        return sum(layer.ring_bytes for layer in self.layers)

    def add_layer(self, channels: int, taps: int, matrix: tuple[int, int, int] = _NO_MATRIX) -> StateLayer:
        self.layers.append(StateLayer(self._kernels, channels, taps, matrix))
        return self.layers[-1]

    def allocate(self, states: int, rings: int) -> None:
        self._rings = rings
        for layer in self.layers:
            layer.allocate(states, rings)

    def metadata(self, batch: ForwardBatch, *, is_padded: bool) -> tuple[list[Ints], int]:
        """Return the arrays of a batch's `Scans`, and its last field. If it `is_padded`, its rows fix their sizes.

        A batch that has no scans, as at start-up, is run as one text, and leaves no state.
        """
        if not self.layers:
            return [], 0
        rows = len(batch.tokens)
        scans = (
            batch.scans if len(batch.scans) else np.array(Scan(0, rows, 0, 0, 0, NO_STATE, NO_STATE, 0, 0), np.int32)
        )
        table, saves = scans.reshape(-1, _FIELDS), np.full(rows, NO_STATE, np.int32)
        saves[: len(batch.saves)] = batch.saves
        if not is_padded:
            return [table, saves], int(Scan(*table.T).replayed.sum())
        padded = np.zeros((min(rows, self._rings), _FIELDS), np.int32)
        padded[: len(table)] = table
        return [padded, saves], len(padded) * RING
