"""Follows a reply through a snapshot token by token, and remembers every step for the next reply."""
