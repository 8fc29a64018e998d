"""What one API process counts of its requests. Plain numbers are cheap to raise, and to send to another process."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from math import inf
from typing import Any

from prometheus_client.utils import floatToGoString

from decode_service.engine.messages import Mode, TokenOrigin

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0, inf)
SubjectVersion = tuple[str, int]


class Buckets:
    """A histogram of seconds. A value counts in the first bucket whose bound it does not pass."""

    def __init__(self, values: Iterable[float] = ()) -> None:
        self.counts, self.sum = [0] * len(BOUNDS), 0.0
        for seconds in values:
            self.observe(seconds)

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.sum += seconds

    def add(self, other: "Buckets") -> None:
        self.counts = [ours + theirs for ours, theirs in zip(self.counts, other.counts, strict=True)]
        self.sum += other.sum

    def cumulative(self) -> list[tuple[str, int]]:
        """Return each bound with the count of all values up to it, as Prometheus takes a histogram."""
        return list(zip(map(floatToGoString, BOUNDS), accumulate(self.counts), strict=True))


class VersionCounts:
    """The counts of the finished choices that one registered version constrained."""

    def __init__(self) -> None:
        self.finished = Counter[str]()  # By finish reason.
        self.marks = Counter[str]()  # Of what was closed or overruled, by the name of its metric.
        self.latency = Buckets()

    def count_choice(self, finish_reason: str, details: Mapping[str, Any], seconds: float) -> None:
        """Count a choice, given its `guiderail` object and its latency."""
        overruled = len(details["overruled_fields"] or ())
        self.finished[finish_reason] += 1
        self.marks["requests_closed_early"] += details["closed_early"]
        self.marks["requests_overruled"] += overruled > 0
        self.marks["closed_fields"] += len(details["closed_fields"])
        self.marks["overruled_fields"] += overruled
        self.latency.observe(seconds)

    def add(self, other: "VersionCounts") -> None:
        self.finished.update(other.finished)
        self.marks.update(other.marks)
        self.latency.add(other.latency)


class Tally:
    """The counts since they were last taken for the decoder's `Metrics`."""

    def __init__(self) -> None:
        self.finished = defaultdict[tuple[Mode, str], int](int)  # Choices, by their mode and finish reason.
        self.generated_tokens = defaultdict[TokenOrigin, int](int)
        self.closed = self.prompt_tokens = self.cached_tokens = self.snapshot_hits = self.snapshot_misses = 0
        self.first_token = defaultdict[Mode, Buckets](Buckets)
        self.between_tokens = defaultdict[Mode, Buckets](Buckets)
        self.latencies = defaultdict[Mode, list[float]](list)
        self.versions = defaultdict[SubjectVersion, VersionCounts](VersionCounts)

    def count_request(self, mode: Mode, prompt_tokens: int, cached_tokens: int, seconds: float) -> None:
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        self.latencies[mode].append(seconds)

    def count_snapshot_lookup(self, hit: bool) -> None:
        self.snapshot_hits += hit
        self.snapshot_misses += not hit

    def take(self) -> "Tally":
        """Return the counts, and start again from nothing."""
        taken = Tally()
        taken.__dict__, self.__dict__ = self.__dict__, taken.__dict__
        return taken
