"""Decides whether the next step is launched while the one before it is still in flight.

Running ahead hides the host's work behind the device's. But the step ahead must assume that each sequence goes on with
just the token being sampled. Where forced text or a wrong guess intervenes, that sequence loses the step. So running
ahead pays while the host's time exceeds the share of the device's time that is lost: with 2 ms on the host and 6 on the
device, until a third of the sequences lose their step.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MEMORY = 0.9  # The weight of a step's figures, each time that another follows it.


class OverlapPolicy:
    """Keeps running averages of the host's time, the device's time, and how often a step ahead would be lost."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._host = self._device = self._predicted = self._settled = 0.0
        self._awake = clock()

    @property
    def pays(self) -> bool:
        """Whether running a step ahead is worth it at present."""
        return (self._settled - self._predicted) * self._device <= self._settled * self._host

    def wake(self) -> None:
        """Restart the clock after a time without work."""
        self._awake = self._clock()

    def now(self) -> float:
        return self._clock()

    @contextmanager
    def waiting(self, launched: float) -> Iterator[None]:
        """Time the wait for a step that was launched at that moment."""
        self._host = _MEMORY * self._host + self._clock() - self._awake
        yield
        started, self._awake = max(launched, self._awake), self._clock()
        self._device = _MEMORY * self._device + self._awake - started
        self._predicted, self._settled = _MEMORY * self._predicted, _MEMORY * self._settled

    def count(self, predicted: int, settled: int) -> None:
        """Record how many sequences have just been settled, and how many of them a step ahead would have served."""
        self._predicted += predicted
        self._settled += settled
