"""Regular expressions, read by Python's own parser and lowered to automata."""
