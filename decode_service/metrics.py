"""The decode service's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from decode_service.engine.messages import Report

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.requests = self._counter("requests", "Finished choices.", "mode", "finish_reason")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of finished requests.")
        self.cached_tokens = self._counter("prompt_tokens_cached", "Those of them that the radix cache supplied.")
        self.generated_tokens = self._counter("generation_tokens", "Tokens generated.")
        self.first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.latency = self._histogram("request_latency_seconds", "From arrival to the last token.")
        self.compiler_connected = self._gauge("compiler_connected", "1 while the link to the compiler is up.")
        self._plan_lookups = self._counter("plan_cache_lookups", "A miss asks the compiler.", "result")
        self._steps = self._counter("steps", "Forward passes.")
        self._computed_tokens = self._counter("computed_tokens", "Rows of all forward passes.")
        self._preemptions = self._counter("preemptions", "Times that a request gave up its slots.")
        self._running = self._gauge("requests_running", "Choices in the batch.")
        self._waiting = self._gauge("requests_waiting", "Choices waiting for room in the batch.")
        self._pool_usage = self._gauge("kv_pool_usage_ratio", "Share of the KV pool that running choices hold.")

    def count_step(self, report: Report) -> None:
        self._steps.inc(report.computed_tokens > 0)
        self._computed_tokens.inc(report.computed_tokens)
        self._preemptions.inc(report.preemptions)
        self._running.set(report.running)
        self._waiting.set(report.waiting)
        self._pool_usage.set(report.pool_usage)

    def count_plan_lookup(self, hit: bool) -> None:
        self._plan_lookups.labels("hit" if hit else "miss").inc()

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="guiderail", registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(name, meaning, namespace="guiderail", registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, ["mode"], namespace="guiderail", registry=self.registry, buckets=_SECONDS)
