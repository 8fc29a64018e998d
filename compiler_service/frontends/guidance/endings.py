"""Writes where the lexer ends a terminal as limits on what may follow it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from operator import or_

from compiler_service.automata import dfa
from compiler_service.automata.bands import Band
from compiler_service.automata.dfa import Dfa
from compiler_service.frontends.guidance.lexer import ALWAYS, Lexer, not_before
from compiler_service.frontends.regex.counted import cut
from compiler_service.frontends.regex.lower import full_matches
from compiler_service.frontends.regex.pieces import Chain, Loop, Piece, Union, matches, non_empty
from compiler_service.frontends.regex.tree import is_fixed
from guiderail_shared.grammar.bounds import UNBOUNDED


def pieces_read(
    lexer: Lexer, number: int, *, banned: int = 0, meets_bound: bool = True, tells_ties: bool = False
) -> list[tuple[frozenset[int], Piece]]:
    """Return the texts on which a lexer reads one of its terminals, each with the limit on what follows it.

    The bytes in `banned` follow none. If the terminal `meets_bound`, it also ends at its greatest length where it would
    otherwise read on. If it `tells_ties`, a piece comes with all the terminals that its texts match.
    """
    text = lexer.terminals[number]

    def parts(but: int | None) -> Iterator[tuple[frozenset[int], Dfa, Dfa]]:
        grouped = lexer.texts(number, lambda one: (one.read if tells_ties else frozenset(), one.banned(but=but)))
        return ((read, texts, not_before(banned | more)) for (read, more), texts in grouped.items())

    pieces: list[tuple[frozenset[int], Piece]] = []
    if text.nodes is None:
        pieces += ((read, replace(text.band, texts=texts, followed_by=rest)) for read, texts, rest in parts(None))
        if meets_bound and (most := text.band.most) < UNBOUNDED:
            pieces += ((read, Band(texts, most, most, rest)) for read, texts, rest in parts(number))
    elif any(taken & ALWAYS for taken in lexer.rivals[number].values()):
        exact = full_matches(text.nodes)
        pieces += ((read, Band(dfa.intersection(texts, exact), followed_by=rest)) for read, texts, rest in parts(None))
    else:
        but = number if is_fixed(text.nodes) else None
        ahead = reduce(or_, (ending.banned(but=but) for ending in lexer.endings[number].values()), banned)
        pieces.append((frozenset({number}), _followed_by(non_empty(cut(text.nodes)), not_before(ahead))))
    return pieces


def _followed_by(piece: Piece, rest: Dfa) -> Piece:
    """Put a limit on what follows the last band of a piece, none of whose texts may be empty."""
    match piece:
        case Band():
            return replace(piece, followed_by=rest)
        case Union(parts):
            return Union(tuple(_followed_by(part, rest) for part in parts))
        case Loop(body, least, most):
            fewer = Loop(body, max(least - 1, 0), most if most == UNBOUNDED else most - 1)
            return Chain((fewer, _followed_by(body, rest)))
        case Chain(parts):
            ending = Chain((*parts[:-1], _followed_by(non_empty(parts[-1]), rest)))
            return Union((ending, _followed_by(Chain(parts[:-1]), rest))) if matches(parts[-1], "") else ending
