"""Measures whether constrained replies are right, beside the same prompts with no constraint."""
