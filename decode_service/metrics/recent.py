"""Figures over the last five minutes, in bounded memory."""

import time
from collections import Counter, deque
from collections.abc import Callable, Mapping

_SECONDS = 300
_MOST_SAMPLES = 50_000


class RecentCounts:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._seconds: deque[tuple[int, Counter[str]]] = deque(maxlen=_SECONDS)

    def add(self, counts: Mapping[str, int]) -> None:
        second = int(self._clock())
        if not self._seconds or self._seconds[-1][0] != second:
            self._seconds.append((second, Counter()))
        self._seconds[-1][1].update(counts)

    def share(self, part: str, *whole: str) -> float:
        """0 if nothing was counted."""
        recent = [counts for second, counts in self._seconds if second > self._clock() - _SECONDS]
        total = sum(counts[name] for counts in recent for name in whole)
        return sum(counts[part] for counts in recent) / total if total else 0.0


class RecentSamples:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._samples: deque[tuple[float, float]] = deque(maxlen=_MOST_SAMPLES)

    def add(self, value: float) -> None:
        self._samples.append((self._clock(), value))

    def p95(self) -> float:
        """By nearest rank, and 0 if there is no sample."""
        since = self._clock() - _SECONDS
        values = sorted(value for moment, value in self._samples if moment > since)
        return values[(95 * len(values) - 1) // 100] if values else 0.0
