"""Automata over characters, and their spelling as bytes."""
