"""Compiles a source to a snapshot: picks the front end, joins frames, and warms masks."""
