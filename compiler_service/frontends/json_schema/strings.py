"""Builds the automata for string constraints. With `loose` they accept what may be valid, or else what certainly is."""

from dataclasses import replace
from functools import reduce

from compiler_service import limits
from compiler_service.automata import bands, dfa
from compiler_service.automata.bands import Band
from compiler_service.automata.dfa import ANY_TEXT, NO_TEXT, Dfa
from compiler_service.frontends.json_schema.document import Schema
from compiler_service.frontends.json_schema.formats import format_dfa
from compiler_service.frontends.json_schema.reader import FormulaReader
from compiler_service.frontends.json_schema.shapes import AllOf, Either, Every, Formula, Language, Leaf, Not, String
from compiler_service.frontends.regex import pieces
from compiler_service.frontends.regex.counted import has_large_repeat, pattern_bands, pattern_lengths, pattern_piece
from guiderail_shared.grammar.bounds import UNBOUNDED


def is_in(language: Language, text: str, loose: bool) -> bool:
    """Tell whether a text fits the pattern or format itself, whatever `language.holds` says."""
    if language.keyword == "format":
        return format_dfa(language.source, loose).matches(text)
    return pieces.matches(pattern_piece(language.source, loose), text)


def string_piece(shape: String) -> pieces.Piece:
    """Return the strings that are generated for a shape.

    A pattern that nothing else constrains need not fit in bands.
    """
    match shape:
        case String(length, (Language("pattern", source, True),)) if has_large_repeat(source) and not shape.other_than:
            if all(map(length.holds, pattern_lengths(source))):
                return pattern_piece(source, False)
    return pieces.Union(tuple(string_bands(shape, loose=False)))


def without(shape: String, text: str, *, only_last: bool = False) -> String:
    """Narrow a shape to the strings that do not hold a text, or do not end with it. An empty one rules nothing out."""
    if not text or not all(pieces.may_hold(string_piece(shape), char) for char in set(text)):
        return shape
    pattern = "".join(f"\\u{ord(char):04x}" for char in text) + (r"(?![\s\S])" if only_last else "")
    return replace(shape, languages=(*shape.languages, Language("pattern", pattern, holds=False)))


def string_bands(shape: String, loose: bool) -> list[Band]:
    """Return the strings of a shape as a union of bands."""
    found = [Band(ANY_TEXT, *shape.length)]
    for keyword, source, holds in sorted(shape.languages, key=lambda language: not language.holds):
        longest, way = max((band.most for band in found), default=0), loose == holds
        texts = pattern_bands(source, way, longest) if keyword == "pattern" else [Band(format_dfa(source, way))]
        found = bands.intersection(found, texts if holds else bands.complement(texts))
    if shape.other_than:
        return bands.intersection(found, bands.complement([Band(dfa.one_of(shape.other_than))]))
    return found


def keys_dfa(reader: FormulaReader, formulas: AllOf, loose: bool) -> Dfa:
    """Return the automaton of the strings that fit.

    Keys are told apart by automata alone, so lengths are states too.
    """
    return reduce(dfa.intersection, (_formula_dfa(reader, formula, loose) for formula in formulas), ANY_TEXT)


def _formula_dfa(reader: FormulaReader, formula: Formula, loose: bool) -> Dfa:
    limits.spend(4)  # References can share a part so often that merely visiting it is too much.
    match formula:
        case Schema():
            return _formula_dfa(reader, reader.formula(formula), loose)
        case Every(parts):
            return keys_dfa(reader, parts, loose)
        case Either(parts):
            return reduce(dfa.union, (_formula_dfa(reader, part, loose) for part in parts), NO_TEXT)
        case Not(parts):
            return dfa.difference(ANY_TEXT, keys_dfa(reader, parts, not loose))
        case Leaf() if shape := formula.typed.get(String):
            return reduce(dfa.union, [_key_dfa(band, loose) for band in string_bands(shape, loose)] or [NO_TEXT])
        case Leaf():
            return dfa.one_of(frozenset(value for value in formula.constants if isinstance(value, str)))


def _key_dfa(band: Band, loose: bool) -> Dfa:
    least, most = band.least, band.most
    if limits.KEY_LENGTH < most < UNBOUNDED:
        most = UNBOUNDED if loose else max(least, limits.KEY_LENGTH)
    if (least, most) == (0, UNBOUNDED):
        return band.texts
    return dfa.intersection(band.texts, dfa.of_length(least, most if most < UNBOUNDED else None))
