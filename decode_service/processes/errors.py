"""The errors with which the engine fails a request."""


class GenerationError(Exception):
    """The engine failed on a request that it had accepted."""


class EngineDeadError(GenerationError):
    """The engine's process has ended, so no request can be served."""
