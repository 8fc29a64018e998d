"""The error with which a service ends."""


class StartupError(Exception):
    """A service cannot start, or cannot go on. The message is the one line that its operator sees."""
