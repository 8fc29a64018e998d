"""The decode service's Prometheus metrics."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from decode_service.engine.messages import MODES, Mode, StepOutput, TokenOrigin
from decode_service.metrics.recent import RecentCounts, RecentSamples

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_CACHES = ("plan", "state")  # As the label was released: `plan` is the cache of snapshots.


class Metrics:
    """All of a decoder's metrics, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.requests = self._counter("requests", "Finished choices.", "mode", "finish_reason")
        self.closed = self._counter("requests_closed_early", "Choices that were steered to an end by their budget.")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of finished requests.")
        self.cached_tokens = self._counter("prompt_tokens_cached", "Those of them that the radix cache supplied.")
        self.generated_tokens = self._counter("generation_tokens", "Tokens generated.", "origin")
        for origin in TokenOrigin:  # Each series exists from the start, even if no guess is ever right.
            self.generated_tokens.labels(origin)
        self.first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.between_tokens = self._histogram("inter_token_latency_seconds", "A choice's wait for each later token.")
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

    def count_step(self, output: StepOutput) -> None:
        """Record the counts of one engine step, and the state that it leaves."""
        self._count(output.counts)
        self._running.set(output.running)
        self._waiting.set(output.waiting)
        self._pool_usage.set(output.pool_usage)
        self._grammar_bytes.set(output.grammar_bytes)

    def count_snapshot_lookup(self, hit: bool) -> None:
        self._count({"plan_hit" if hit else "plan_miss": 1})

    def count_latency(self, mode: Mode, seconds: float) -> None:
        self._latency.labels(mode).observe(seconds)
        self._latencies[mode].add(seconds)

    def _count(self, counts: dict[str, int]) -> None:
        self._recent.add(counts)
        for name, count in counts.items():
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

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, ["mode"], namespace="guiderail", registry=self.registry, buckets=_SECONDS)
