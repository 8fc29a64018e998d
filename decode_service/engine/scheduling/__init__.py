"""Decides which sequences run in a step, and which of their tokens."""
