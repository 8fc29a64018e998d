"""The front ends. Each reads one notation, and lowers it to rules."""
