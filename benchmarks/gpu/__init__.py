"""Measures on a card what users get, with no network: `python -m benchmarks.gpu`."""
