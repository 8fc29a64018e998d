"""Metrics by subject and version, for watching a rollout. However many the registry has, few have series."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping

from cachetools import LRUCache
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from decode_service.engine.messages import FinishReason
from decode_service.metrics.tally import SubjectVersion, VersionCounts

MAX_VERSIONS = 100
_IDLE_SECONDS = 300
_REMEMBERED = 10_000  # Versions that have lost their series. One that is forgotten counts as new again.
_LABELS = ("subject", "version")
_COUNTERS = {
    "requests_closed_early": "Choices of a version that were steered to an end by their budget.",
    "requests_overruled": "Choices in which a version overruled the model.",
    "closed_fields": "Values of a version that a budget cut short or filled in.",
    "overruled_fields": "Values that a version ended or bent.",
}


class VersionMetrics(Collector):
    """Keeps series for at most `MAX_VERSIONS` versions, and counts the rest together under empty labels.

    A new version always gets series, if need be those of the one that was used longest ago. A version that has lost
    them waits for one to fall idle: if it did not, more busy versions than places would keep resetting one another.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._tracked = OrderedDict[SubjectVersion, tuple[VersionCounts, float]]()  # With its last use, oldest first.
        self._evicted = LRUCache[SubjectVersion, bool](_REMEMBERED)
        self._others = VersionCounts()

    def add(self, by_version: Mapping[SubjectVersion, VersionCounts]) -> None:
        # Those with series go first, so that a newcomer does not take the place of one that is in use just now.
        for version in sorted(by_version, key=lambda one: one not in self._tracked):
            self._totals_of(version).add(by_version[version])

    def collect(self) -> Iterator[Metric]:
        prefix = "guiderail_version"
        requests = CounterMetricFamily(
            f"{prefix}_requests", "Finished choices of a version.", labels=(*_LABELS, "finish_reason")
        )
        latency = HistogramMetricFamily(
            f"{prefix}_request_latency_seconds", "From arrival to a choice's last token.", labels=_LABELS
        )
        counters = {
            name: CounterMetricFamily(f"{prefix}_{name}", meaning, labels=_LABELS)
            for name, meaning in _COUNTERS.items()
        }
        for labels, totals in self._series():
            # `rate` misses the counts that a series starts with, so all of a version's series start together.
            for reason in dict.fromkeys((*FinishReason, *totals.finished)):
                requests.add_metric([*labels, reason], totals.finished[reason])
            latency.add_metric(labels, totals.latency.cumulative(), totals.latency.sum)
            for name, family in counters.items():
                family.add_metric(labels, totals.marks[name])
        yield from (requests, latency, *counters.values())

    def _series(self) -> Iterator[tuple[list[str], VersionCounts]]:
        for (subject, number), (totals, _) in self._tracked.items():
            yield [subject, str(number)], totals
        if self._others.finished:
            yield ["", ""], self._others

    def _totals_of(self, version: SubjectVersion) -> VersionCounts:
        """Return where a version is counted, and note that it has been used."""
        now = self._clock()
        if version not in self._tracked and len(self._tracked) >= MAX_VERSIONS:
            oldest, (_, last_used) = next(iter(self._tracked.items()))
            if self._evicted.get(version) and now - last_used < _IDLE_SECONDS:
                return self._others
            del self._tracked[oldest]
            self._evicted[oldest] = True
        totals, _ = self._tracked.pop(version, (VersionCounts(), now))
        self._tracked[version] = totals, now
        return totals
