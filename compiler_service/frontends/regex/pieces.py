"""Defines the pieces into which a regex is cut when it has more to count than one lexeme can. The parser joins them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from compiler_service import limits
from compiler_service.automata import dfa
from compiler_service.automata.bands import Band
from compiler_service.automata.dfa import EMPTY_TEXT, Dfa
from compiler_service.automata.spelling import as_utf8
from compiler_service.rules.builder import Builder
from compiler_service.rules.mutable_rule import START, MutableRule
from guiderail_shared.grammar.automaton import Automaton
from guiderail_shared.grammar.rules import Lexeme, RuleCall


@dataclass(frozen=True)
class Chain:
    """A concatenation of pieces."""

    parts: tuple["Piece", ...]


@dataclass(frozen=True)
class Union:
    parts: tuple["Piece", ...]


@dataclass(frozen=True)
class Loop:
    """A repeated piece, which a rule counts."""

    body: "Piece"  # It is never empty, or the parser would follow every count that empty matches can reach.
    least: int
    most: int


Piece = Band | Chain | Union | Loop


def non_empty(piece: Piece) -> Piece:
    """Return a piece with the same texts, but for the empty one."""
    limits.spend(1)
    if not matches(piece, ""):
        return piece
    match piece:
        case Band():
            return replace(piece, texts=dfa.difference(piece.texts, EMPTY_TEXT))
        case Chain(parts):
            return Union(tuple(Chain((non_empty(part), *parts[at + 1 :])) for at, part in enumerate(parts)))
        case Union(parts):
            return Union(tuple(map(non_empty, parts)))
        case Loop():
            return replace(piece, least=1)


def matches(piece: Piece, text: str) -> bool:
    return len(text) in _ends(piece, text, {0})


def may_hold(piece: Piece, char: str) -> bool:
    """Tell whether any of a piece's automata can read a character."""
    match piece:
        case Band(texts):
            used = {index for moves in texts.moves for index in moves}
            return any(low <= ord(char) <= high for index in used for low, high in texts.classes[index])
        case Loop(body):
            return may_hold(body, char)
    return any(may_hold(part, char) for part in piece.parts)


def _ends(piece: Piece, text: str, starts: set[int]) -> set[int]:
    """Return the offsets at which a match can end that began at one of `starts`."""
    match piece:
        case Band(texts, least, most):
            lengths = ((start, size) for start in starts for size in texts.prefixes(text[start : start + most]))
            return {start + size for start, size in lengths if size >= least}
        case Chain(parts):
            for part in parts:
                starts = _ends(part, text, starts)
            return starts
        case Union(parts):
            return {end for part in parts for end in _ends(part, text, starts)}
        case Loop(body, least, most):
            ends: set[int] = set()
            for count in range(min(most, len(text)) + 1):
                if count >= least:
                    starts = starts - ends  # Fewer repeats have led there, and leave more room.
                    ends |= starts
                starts = _ends(body, text, starts)
            return ends


def as_symbol(builder: Builder, piece: Piece, spell: Callable[[Dfa], Automaton] = as_utf8) -> Lexeme | RuleCall:
    """Return the symbol that reads a piece: a lexeme if it is one band, and otherwise a call of a new rule."""

    def write(piece: Piece, rule: MutableRule, start: int) -> int:
        limits.spend(4)
        if isinstance(piece, Chain):
            for part in piece.parts:
                start = write(part, rule, start)
            return start
        if isinstance(piece, Union):
            end = rule.node()
            for part in piece.parts:
                rule.edge(write(part, rule, start), None, end)
            return end
        return rule.edge(start, as_symbol(builder, piece, spell))

    match piece:
        case Band(texts, least, most, followed_by):
            return builder.lexeme(spell(texts), least=least, most=most, followed_by=followed_by)
        case Union((only,)):
            return as_symbol(builder, only, spell)
    rule = builder.rule()
    if isinstance(piece, Loop):
        rule.least, rule.most, rule.finals = piece.least, piece.most, {START}
        rule.edge(write(piece.body, rule, rule.edge(START, None, ticks=True)), None, START)
    else:
        rule.finals.add(write(piece, rule, START))
    return rule.call
