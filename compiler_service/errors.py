"""Defines `GrammarError`, the one error that a grammar can cause, and how it names a place in the source."""

from collections.abc import Iterator
from contextlib import contextmanager

from guiderail_shared.grammar.source import escape_surrogates
from guiderail_shared.parser.earley import AmbiguityError

Location = str | tuple[int, int]  # A JSON pointer, or a line and column.


class GrammarError(ValueError):
    """The grammar is broken, matches nothing, is past a limit, or asks for something that cannot be enforced.

    In a JSON Schema, `pointer` is the JSON pointer of the cause; the root's is the empty string. In a Lark or GBNF
    grammar, `line` and `column` count from 1.
    """

    def __init__(self, reason: str, place: Location | None = None) -> None:
        super().__init__(reason, place)
        self.reason = escape_surrogates(reason)  # It may quote the source, and must still be text.
        self.place = place
        self.pointer = place if isinstance(place, str) else None
        self.line = place[0] if isinstance(place, tuple) else None
        self.column = place[1] if isinstance(place, tuple) else None

    def __str__(self) -> str:
        return self.reason if self.place is None else f"{self.reason} (at {describe_location(self.place)})"


def location_in(text: str, offset: int) -> tuple[int, int]:
    """Return the line and column of an offset, both counted from 1."""
    return text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)


def describe_location(place: Location) -> str:
    """Write a location as messages show it: `#/properties/name`, or `line 3, column 1`."""
    return f"#{escape_surrogates(place)}" if isinstance(place, str) else f"line {place[0]}, column {place[1]}"


@contextmanager
def located(place: Location | None) -> Iterator[None]:
    """Give this place to any `GrammarError` from the block that has none."""
    try:
        yield
    except GrammarError as error:
        if error.place is None:
            raise GrammarError(error.reason, place) from None
        raise


@contextmanager
def refusing_ambiguity() -> Iterator[None]:
    """Turn the parser's `AmbiguityError` into a `GrammarError`."""
    try:
        yield
    except AmbiguityError as error:
        raise GrammarError(f"the grammar is past the limit on ambiguity: {error}") from None
