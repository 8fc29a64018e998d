"""Keeps account of the KV pool's slots, and reuses those of shared prefixes."""
