"""Answers questions about a compiled grammar: what it accepts, and whether it includes another."""
