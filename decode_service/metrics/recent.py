"""Figures over the last five minutes, in bounded memory."""

import time
from collections import Counter, deque
from collections.abc import Callable, Mapping

_WINDOW_SECONDS = 300
_MAX_SAMPLES = 50_000


class RecentCounts:
    """Named counters, kept in one bucket for each second."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._seconds: deque[tuple[int, Counter[str]]] = deque(maxlen=_WINDOW_SECONDS)

    def add(self, counts: Mapping[str, int]) -> None:
        second = int(self._clock())
        if not self._seconds or self._seconds[-1][0] != second:
            self._seconds.append((second, Counter()))
        self._seconds[-1][1].update(counts)

    def share(self, part: str, *total_of: str) -> float:
        """Return the recent count of `part` over the sum of the counts in `total_of`, or 0 if that sum is 0."""
        recent = [counts for second, counts in self._seconds if second > self._clock() - _WINDOW_SECONDS]
        total = sum(counts[name] for counts in recent for name in total_of)
        return sum(counts[part] for counts in recent) / total if total else 0.0


class RecentSamples:
    """The latest samples of one quantity, each with its time."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._samples: deque[tuple[float, float]] = deque(maxlen=_MAX_SAMPLES)

    def add(self, value: float) -> None:
        self._samples.append((self._clock(), value))

    def p95(self) -> float:
        """Return the 95th percentile of the recent samples by nearest rank, or 0 if there is none."""
        since = self._clock() - _WINDOW_SECONDS
        values = sorted(value for moment, value in self._samples if moment > since)
        return values[(95 * len(values) - 1) // 100] if values else 0.0
