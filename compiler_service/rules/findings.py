"""Collects what a front end notices about a grammar: warnings, and places that leave much open."""

from typing import NamedTuple

from compiler_service.errors import Location, describe_location
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.grammar.rules import Lexeme, Symbol
from guiderail_shared.grammar.source import escape_surrogates

_LETTERS = 26


class Finding(NamedTuple):
    """A message about one place in a grammar's source."""

    place: str  # Such as `#/properties/name` or `line 3, column 1`.
    message: str

    def __str__(self) -> str:
        return f"{self.message} (at {self.place})"


class Findings:
    """The warnings and advice that a front end gathers. Each is kept once, in order."""

    def __init__(self) -> None:
        self.warnings: dict[Finding, None] = {}
        self.wide: dict[Finding, None] = {}

    def warn(self, place: Location, message: str) -> None:
        """Note a place where valid texts were given up, or a keyword is not what it seems."""
        self.warnings[Finding(describe_location(place), escape_surrogates(message))] = None

    def advise(self, place: Location, message: str) -> None:
        """Note a place that leaves much open, with advice on narrowing it."""
        self.wide[Finding(describe_location(place), escape_surrogates(message))] = None


def is_wide(symbol: Symbol) -> bool:
    """Tell whether a symbol is free text: a lexeme of any length, with a loop on an alphabet's worth of bytes."""
    if not isinstance(symbol, Lexeme) or (symbol.length and symbol.length.most < UNBOUNDED):
        return False
    automaton = symbol.automaton
    return any(
        sum(high - low + 1 for low, high, target in automaton.arcs(state) if target == state) >= _LETTERS
        for state in range(len(automaton))
    )


def advise_if_wide(findings: Findings, place: Location, name: str, symbol: Symbol) -> None:
    if is_wide(symbol):
        findings.advise(place, f"{name} reads free text of any length: bound the repetition, as in {{1,40}}")
