"""Programs that measure servers. See docs/benchmarks.md."""
