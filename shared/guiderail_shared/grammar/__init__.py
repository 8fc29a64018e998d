"""A grammar as data: its source, its rules and automata, and the snapshot in which those are stored."""
