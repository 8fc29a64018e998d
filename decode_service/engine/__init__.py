"""Turns requests into tokens. It knows no HTTP, and only `engine` itself touches the model."""
