"""Renders messages through the chat template, and tokenizes the result."""
