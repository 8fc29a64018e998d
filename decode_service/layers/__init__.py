"""What models are made of. Each layer loads its own rank's part of its weights, and computes on any kernels."""
