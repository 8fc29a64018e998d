"""Runs the engine's steps: the forward pass, CUDA graphs and sampling."""
