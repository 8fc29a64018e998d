"""The arithmetic of a forward pass on a CPU."""
