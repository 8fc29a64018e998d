"""The decode service's Prometheus metrics."""

import time
from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from decode_service.engine.messages import MODES, Mode, StepOutput, TokenOrigin
from decode_service.metrics.recent import RecentCounts, RecentSamples
from decode_service.metrics.tally import Buckets, Tally
from decode_service.metrics.versions import VersionMetrics

_CACHES = ("plan", "state")  # As the label was released: `plan` is the cache of snapshots.


class _Histogram(Collector):
    """A histogram of seconds for each mode. Unlike the library's, it takes many observations at once."""

    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning = f"guiderail_{name}", meaning
        self._totals: dict[Mode, tuple[Buckets, float]] = {}  # With the time at which each began.

    def add(self, by_mode: dict[Mode, Buckets]) -> None:
        for mode, buckets in by_mode.items():
            self._totals.setdefault(mode, (Buckets(), time.time()))[0].add(buckets)

    def collect(self) -> Iterator[HistogramMetricFamily]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=["mode"])
        for mode, (buckets, created) in self._totals.items():
            family.add_metric([mode], buckets.cumulative(), buckets.sum)
            family.add_sample(f"{self._name}_created", {"mode": mode}, created)
        yield family


class Metrics:
    """All of a decoder's metrics, in a registry of their own. They come from its steps and its processes' tallies."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._requests = self._counter("requests", "Finished choices.", "mode", "finish_reason")
        self._closed = self._counter("requests_closed_early", "Choices that were steered to an end by their budget.")
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of finished requests.")
        self._cached_tokens = self._counter("prompt_tokens_cached", "Those of them that the radix cache supplied.")
        self._generated_tokens = self._counter("generation_tokens", "Tokens generated.", "origin")
        for origin in TokenOrigin:  # Each series exists from the start, even if no guess is ever right.
            self._generated_tokens.labels(origin)
        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._between_tokens = self._histogram("inter_token_latency_seconds", "A choice's wait for each later token.")
        self.compiler_connected = self._gauge("compiler_connected", "1 while the link to the compiler is up.")
        self._latency = self._histogram("request_latency_seconds", "From arrival to the last token.")
        self._running = self._gauge("requests_running", "Choices in the batch.")
        self._waiting = self._gauge("requests_waiting", "Choices waiting for room in the batch.")
        self._pool_usage = self._gauge("kv_pool_usage_ratio", "Share of the KV pool that running choices hold.")
        self._grammar_bytes = self._gauge("grammar_cache_bytes", "The engine's snapshots, states and masks, estimated.")
        rows = self._counter("computed_tokens", "Rows of all forward passes.", "mode")
        lookups = self._counter("grammar_cache_lookups", "Snapshots and masks asked for.", "cache", "result")
        self._counters = {
            "steps": self._counter("steps", "Forward passes."),
            "overlapped_steps": self._counter("steps_overlapped", "Those launched before the last one was settled."),
            "memory_errors": self._counter("steps_out_of_memory", "Those for which the device had no memory."),
            "preemptions": self._counter("preemptions", "Times that a request gave up its slots."),
            "guesses": self._counter("draft_guesses", "Tokens guessed for a pass to check."),
            "draft_errors": self._counter("draft_errors", "Failures of the drafter, which cost speed alone."),
            "masked_tokens": self._counter("mask_tokens", "The vocabulary's size, for each mask applied."),
            "banned_tokens": self._counter("mask_tokens_banned", "The tokens that those masks banned."),
            **{f"{mode}_rows": rows.labels(mode) for mode in MODES},
            **{f"{cache}_{result}": lookups.labels(cache, result) for cache in _CACHES for result in ("hit", "miss")},
        }
        self._recent, self._latencies = RecentCounts(), {mode: RecentSamples() for mode in MODES}
        self._add_recent_gauges()
        self._versions = VersionMetrics()
        self.registry.register(self._versions)

    def count_step(self, output: StepOutput) -> None:
        """Record the counts of one engine step, and the state that it leaves."""
        self._count(output.counts)
        self._running.set(output.running)
        self._waiting.set(output.waiting)
        self._pool_usage.set(output.pool_usage)
        self._grammar_bytes.set(output.grammar_bytes)

    def count_requests(self, tally: Tally) -> None:
        """Record what an API process has counted."""
        for labels, count in tally.finished.items():
            self._requests.labels(*labels).inc(count)
        for origin, count in tally.generated_tokens.items():
            self._generated_tokens.labels(origin).inc(count)
        self._versions.add(tally.versions)
        self._closed.inc(tally.closed)
        self._prompt_tokens.inc(tally.prompt_tokens)
        self._cached_tokens.inc(tally.cached_tokens)
        self._first_token.add(tally.first_token)
        self._between_tokens.add(tally.between_tokens)
        self._latency.add({mode: Buckets(own) for mode, own in tally.latencies.items()})
        for mode, own in tally.latencies.items():
            for seconds in own:
                self._latencies[mode].add(seconds)
        self._count({"plan_hit": tally.snapshot_hits, "plan_miss": tally.snapshot_misses})

    def _count(self, counts: dict[str, int]) -> None:
        self._recent.add(counts)
        for name, count in counts.items():
            if count:
                self._counters[name].inc(count)

    def _add_recent_gauges(self) -> None:
        share, lately = self._recent.share, ", over the last five minutes."
        hit_rate = self._gauge("grammar_cache_hit_rate", f"Share of look-ups that hit{lately}", "cache")
        for cache in _CACHES:
            hit_rate.labels(cache).set_function(partial(share, f"{cache}_hit", f"{cache}_hit", f"{cache}_miss"))
        masked = self._gauge("masked_vocab_ratio", f"Mean share of the vocabulary that a mask banned{lately}")
        masked.set_function(partial(share, "banned_tokens", "masked_tokens"))
        mix = self._gauge("constrained_batch_mix", f"Share of the rows computed{lately}", "mode")
        tail = self._gauge("tail_p95_seconds", f"The 95th percentile of request latency{lately}", "mode")
        for mode in MODES:
            mix.labels(mode).set_function(partial(share, f"{mode}_rows", *(f"{each}_rows" for each in MODES)))
            tail.labels(mode).set_function(self._latencies[mode].p95)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="guiderail", registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="guiderail", registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> _Histogram:
        self.registry.register(histogram := _Histogram(name, meaning))
        return histogram
