"""Finds a checkpoint, and runs it over a packed batch."""
