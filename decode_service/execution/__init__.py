"""Carries out the engine's steps: on the host or on a device, in one process or in several."""
