"""Makes the lexemes with which JSON is written: punctuation, keys, scalars and constants."""

import json
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from compiler_service.automata.bands import Band
from compiler_service.automata.dfa import Dfa
from compiler_service.automata.spelling import as_json_string, as_utf8, with_opening_quote
from compiler_service.frontends.json_schema.numbers import numbers
from compiler_service.frontends.json_schema.shapes import Number, String, exact
from compiler_service.frontends.json_schema.strings import string_bands, string_piece
from compiler_service.frontends.regex.lower import regex_dfa
from compiler_service.frontends.regex.pieces import Union, as_symbol
from compiler_service.rules.builder import Builder
from guiderail_shared.grammar.automaton import Automaton
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.grammar.rules import Lexeme, RuleCall
from guiderail_shared.grammar.source import CompileOptions

GAP = 32  # The most whitespace between two JSON tokens.


class Notation:
    """The lexemes of JSON's syntax, in one compile's style of whitespace."""

    def __init__(self, builder: Builder, options: CompileOptions) -> None:
        self._builder = builder
        self._whitespace, self._is_served = options.whitespace, options.is_served
        self.open_object, self.close_object = builder.literal(b"{"), self._punctuation("~}")
        self.open_array, self.close_array = self._punctuation("[~"), self._punctuation("~]")
        self.close_empty_array = builder.literal(b"]")
        # A key's opening quote belongs to the lexeme before it, so that keys differ in their first byte.
        self.first_key, self.next_key = self._punctuation('~"'), self._punctuation('~,_"')
        self.colon, self.comma = self._punctuation("~:_"), self._punctuation("~,_")

    def key(self, name: str) -> Lexeme:
        """Return the lexeme of a declared key, without its opening quote."""
        return self._builder.literal(_spell(name)[1:])

    def other_key(self, keys: Dfa, declared: tuple[str, ...]) -> Lexeme:
        """Return the lexeme of an undeclared key: any of `keys` that is neither declared nor used already."""
        taken = frozenset(_spell(name)[1:] for name in declared)
        return self._builder.lexeme(as_json_string(keys, one_spelling=True), taken=taken)

    def scalar(self, shape: Number | String) -> list[Lexeme | RuleCall]:
        """Return the symbols that read a number or a string of this shape, one after the other."""
        if isinstance(shape, Number):
            texts, longest, multiples = numbers(shape, one_spelling=False)
            return [self._builder.lexeme(as_utf8(texts), most=longest, multiples=multiples)]
        # An escape is always at hand, so a model would take it as the way out when the character it wants is banned.
        is_plain = self._is_served and bool(shape.languages)
        piece, quote = string_piece(shape), self._builder.literal(b'"')
        is_whole = all(isinstance(part, Band) for part in (piece.parts if isinstance(piece, Union) else [piece]))
        inside = as_symbol(self._builder, piece, partial(as_json_string, one_spelling=is_plain, closes=is_whole))
        return [quote, inside] if is_whole else [quote, inside, quote]

    def constants(self, values: list[Any]) -> Iterator[list[Lexeme]]:
        """Yield the alternatives that read these values: one for all scalars, and one for each object or array."""
        if scalars := [_spell(value) for value in values if not isinstance(value, dict | list)]:
            yield [self._builder.literal(*scalars)]
        yield from (list(self._container(value)) for value in values if isinstance(value, dict | list))

    def distinct_scalars(self, shape: Number | String) -> Iterator[Lexeme]:
        """Yield lexemes for items that must not repeat.

        Each value has one spelling, so equal values are equal texts.
        """
        if isinstance(shape, Number):
            texts, longest, _ = numbers(shape, one_spelling=True)
            yield self._builder.lexeme(as_utf8(texts), most=longest, taken=frozenset())
            return
        for band in string_bands(shape, loose=False):
            string = with_opening_quote(as_json_string(band.texts, one_spelling=True))
            least, most = band.least and band.least + 1, min(band.most + 1, UNBOUNDED)
            yield self._builder.lexeme(string, least=least, most=most, taken=frozenset())

    def distinct_constants(self, values: list[Any]) -> Lexeme:
        """Return one lexeme for scalar constants that must not repeat, spelt as `distinct_scalars` spells them."""
        texts = (_plain(value) if isinstance(value, float) else _spell(value) for value in values)
        return self._builder.lexeme(self._builder.literal(*texts).automaton, taken=frozenset())

    def _container(self, value: Any) -> Iterator[Lexeme]:
        """Yield the lexemes of a constant object or array, with the usual whitespace inside it."""
        if isinstance(value, dict):
            yield self.open_object
            for index, (name, member) in enumerate(value.items()):
                yield from (self.next_key if index else self.first_key, self.key(name), self.colon)
                yield from self._container(member)
            yield self.close_object
        elif isinstance(value, list):
            yield self.open_array
            for index, item in enumerate(value):
                yield from [self.comma] * bool(index)
                yield from self._container(item)
            yield self.close_array if value else self.close_empty_array
        else:
            yield self._builder.literal(_spell(value))

    def _punctuation(self, template: str) -> Lexeme:
        """Make a lexeme from a template.

        `~` is a gap that only flexible whitespace fills, and `_` one where `json.dumps` has a space.
        """
        if self._whitespace != "flexible":
            space = " " if self._whitespace == "spaced" else ""
            return self._builder.literal(template.replace("~", "").replace("_", space).encode())
        return self._builder.lexeme(_flexible(template))


@cache
def _flexible(template: str) -> Automaton:
    return as_utf8(regex_dfa("".join(rf"[ \t\n\r]{{0,{GAP}}}" if char in "~_" else f"\\{char}" for char in template)))


_encode = json.JSONEncoder(ensure_ascii=False).encode


def _spell(value: Any) -> bytes:
    return _encode(value).encode(errors="backslashreplace")


def _plain(number: float) -> bytes:
    return (str(int(exact(number))) if number.is_integer() else format(exact(number), "f")).encode()
