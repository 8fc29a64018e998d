"""Plumbing that knows neither grammars nor HTTP: child processes, asyncio patterns, logs and JSON input."""
