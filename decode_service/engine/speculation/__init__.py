"""Speculative decoding with no draft model: guesses come from earlier replies and from the context."""
