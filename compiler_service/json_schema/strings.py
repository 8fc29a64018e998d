"""The automata of string constraints. With `loose` they accept what may be valid, and otherwise what certainly is."""

from functools import reduce

from compiler_service import limits
from compiler_service.automata import dfa
from compiler_service.automata.dfa import ANY_TEXT, NO_TEXT, Dfa
from compiler_service.json_schema.document import Schema
from compiler_service.json_schema.formats import format_dfa
from compiler_service.json_schema.reader import Reader
from compiler_service.json_schema.shapes import ANY_SIZE, AllOf, Either, Every, Formula, Language, Leaf, Not, String
from compiler_service.regex.lower import pattern_dfa
from shared.bounds import UNBOUNDED


def language_dfa(language: Language, loose: bool) -> Dfa:
    """Of the pattern or format itself, whether or not it is to hold."""
    return (pattern_dfa if language.keyword == "pattern" else format_dfa)(language.source, loose)


def string_dfa(shape: String, loose: bool) -> Dfa:
    """All but the length, which a lexeme counts outside its automaton."""
    texts = reduce(dfa.intersection, (language_dfa(one, loose) for one in shape.languages if one.holds), ANY_TEXT)
    texts = reduce(dfa.difference, (language_dfa(one, not loose) for one in shape.languages if not one.holds), texts)
    return dfa.difference(texts, dfa.one_of(shape.other_than)) if shape.other_than else texts


def keys_dfa(reader: Reader, formulas: AllOf, loose: bool) -> Dfa:
    """The strings that fit. Keys are told apart by automata alone, so here lengths are states too."""
    return reduce(dfa.intersection, (_formula_dfa(reader, formula, loose) for formula in formulas), ANY_TEXT)


def _formula_dfa(reader: Reader, formula: Formula, loose: bool) -> Dfa:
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
            least, most = shape.length
            if limits.KEY_LENGTH < most < UNBOUNDED:
                most = UNBOUNDED if loose else max(least, limits.KEY_LENGTH)
            lengths = (
                ANY_TEXT if (least, most) == ANY_SIZE else dfa.of_length(least, most if most < UNBOUNDED else None)
            )
            return dfa.intersection(string_dfa(shape, loose), lengths)
        case Leaf():
            return dfa.one_of(frozenset(value for value in formula.constants if isinstance(value, str)))
