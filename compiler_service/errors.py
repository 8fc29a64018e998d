"""The one error that a grammar can cause."""

from collections.abc import Iterator
from contextlib import contextmanager


class GrammarError(ValueError):
    """The grammar is broken, matches nothing, is past a limit, or asks for something that cannot be enforced.

    For a JSON Schema, `pointer` is the JSON pointer of the cause; the root's is the empty string.
    """

    def __init__(self, reason: str, pointer: str | None = None) -> None:
        super().__init__(reason, pointer)
        self.reason = reason
        self.pointer = pointer

    def __str__(self) -> str:
        return self.reason if self.pointer is None else f"{self.reason} (at #{self.pointer})"


@contextmanager
def located(pointer: str) -> Iterator[None]:
    """Give this pointer to errors that have none."""
    try:
        yield
    except GrammarError as error:
        raise GrammarError(error.reason, pointer if error.pointer is None else error.pointer) from None
