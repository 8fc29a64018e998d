"""Turns a regex into symbols for a front end's rule. Both functions may add rules, so the grammar's own must exist."""

from collections.abc import Callable

from compiler_service.frontends.regex import terminals
from compiler_service.frontends.regex.counted import regex_piece
from compiler_service.frontends.regex.pieces import as_symbol
from compiler_service.rules.builder import Builder
from guiderail_shared.grammar.rules import Lexeme, RuleCall


def regex_symbol(builder: Builder, source: str) -> Lexeme | RuleCall:
    """Return a symbol that reads the texts that `re.fullmatch` accepts."""
    return as_symbol(builder, regex_piece(source))


def terminal_symbols(builder: Builder, source: str, warn: Callable[[str], None]) -> list[Lexeme | RuleCall]:
    """Return alternative symbols that together read the one match which `re.match` returns."""
    pieces, is_exact = terminals.terminal(source)
    if not is_exact:
        warn(terminals.NARROWED)
    return [as_symbol(builder, piece) for piece in pieces]
