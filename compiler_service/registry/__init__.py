"""Subjects and their immutable versions: the tables, the rules for adding to them, and the HTTP API."""
