"""Subjects and their immutable versions: the tables, and the rules for adding to them. It knows no HTTP."""
