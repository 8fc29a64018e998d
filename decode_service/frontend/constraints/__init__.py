"""Finds the constraint that a request states, and gets the snapshot that enforces it."""
