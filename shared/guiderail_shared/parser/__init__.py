"""Follows a text through a grammar's rules, byte by byte. It knows nothing of tokens."""
