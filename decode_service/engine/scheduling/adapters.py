"""Decides which LoRA adapters are on the device. A sequence whose adapter is not there sits the step out.

An adapter that is needed takes the slot of the one that has gone unused for longest. When all are in use, it waits
until one has had its slot for a whole turn. So neither a long reply nor a busy adapter can keep another one out.
"""

from collections.abc import Collection

import numpy as np

from decode_service.batch import ForwardBatch
from decode_service.config import Capacity
from decode_service.engine.sequence import Sequence

TURN = 64  # In steps. A swap costs several, and most replies end within one turn.


class AdapterTurns:
    """Shares `count` slots among the adapters of the running sequences."""

    def __init__(self, count: int, capacity: Capacity) -> None:
        seats, self._seat_width = capacity.page_table_shape
        self._resident, self._by_seat = [0] * count, np.zeros(seats, np.int32)
        self._loaded_at, self._used_at = [0] * count, [0] * count
        self._waiting: dict[int, None] = {}  # Next in turn first.
        self._step, self._is_needed = 0, False

    def assign(self, running: Collection[Sequence]) -> list[int | None]:
        """Settle the next step's adapters, and return the seats of the sequences that are left without theirs."""
        needed = dict.fromkeys(one.request.adapter for one in running if one.request.adapter) if self._resident else {}
        self._step, self._is_needed = self._step + 1, bool(needed)
        if not needed:
            return []
        for index, adapter in enumerate(self._resident):
            self._used_at[index] = self._step if adapter in needed else self._used_at[index]
        self._waiting = {one: None for one in self._waiting | needed if one in needed and one not in self._resident}
        for adapter, index in zip([*self._waiting], self._free_slots(), strict=False):
            self._resident[index], self._loaded_at[index], self._used_at[index] = adapter, self._step, self._step
            del self._waiting[adapter]
        slots = {0: 0} | {adapter: slot for slot, adapter in enumerate(self._resident, 1) if adapter}
        for one in running:
            self._by_seat[one.seat] = slots.get(one.request.adapter, 0)
        return [one.seat for one in running if one.request.adapter not in slots]

    def mark(self, batch: ForwardBatch) -> ForwardBatch:
        """Tell a batch of the adapters that `assign` has settled."""
        if not self._is_needed:
            return batch
        # One that is not in use may have been unloaded, and must not be read again.
        used = [one * (step == self._step) for one, step in zip(self._resident, self._used_at, strict=True)]
        return batch._replace(
            adapters=self._by_seat[batch.starts // self._seat_width], resident=np.array(used, np.int32)
        )

    def _free_slots(self) -> list[int]:
        """List the slots that may change hands: the unused, longest first, and then those whose turn is over."""
        ages = sorted(zip(self._used_at, self._loaded_at, range(len(self._resident)), strict=True))
        return [index for used, loaded, index in ages if used < self._step or self._step - loaded >= TURN]
