"""Guiderail: an LLM server whose replies fit a schema."""
