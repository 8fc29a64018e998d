"""Makes the lexemes with which JSON is written: punctuation, keys, scalars and constants.

The writers of objects and arrays know no syntax but what a `Notation` gives them. So the subclasses in `call_notations`
write the same shapes in other ways, and enforce the same keywords.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

from compiler_service.automata import dfa
from compiler_service.automata.bands import Band
from compiler_service.automata.dfa import Dfa
from compiler_service.automata.spelling import JSON_QUOTING, Quoting, as_json_string, as_utf8, with_opening_quote
from compiler_service.frontends.json_schema.numbers import numbers
from compiler_service.frontends.json_schema.shapes import Array, Number, Object, String, exact
from compiler_service.frontends.json_schema.strings import string_bands, string_piece, without
from compiler_service.frontends.regex.lower import regex_dfa
from compiler_service.frontends.regex.pieces import Union, as_symbol
from compiler_service.rules.builder import Builder
from guiderail_shared.grammar.automaton import Automaton
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.grammar.rules import Lexeme, Symbol
from guiderail_shared.grammar.source import CompileOptions

GAP = 32  # The most whitespace between two JSON tokens.

Path = tuple[Symbol, ...]  # Symbols that are read one after the other.
Distinct = tuple[Lexeme, Path]  # An item that must not repeat, and any quote that stands on both sides of it.


class Notation:
    """The lexemes of JSON's syntax, in one compile's style of whitespace. No string or key holds the `banned` text."""

    def __init__(
        self, builder: Builder, options: CompileOptions, banned: str = "", quoting: Quoting = JSON_QUOTING
    ) -> None:
        self._builder, self._banned, self._quoting = builder, banned, quoting
        self._whitespace, self._is_served = options.whitespace, options.is_served
        self.inner = self  # The notation of the values inside its objects and arrays.
        self.in_sets = self  # That of an array whose objects or arrays must not repeat. The matcher compares only JSON.
        self.around: tuple[Path, Path] = (), ()  # What stands before and after an object or an array.
        self.open_array, self.close_array = self._punctuation("[~"), self._punctuation("~]")
        self.close_empty_array, self.comma = builder.literal(b"]"), self._punctuation("~,_")
        self.open_object: Path = (builder.literal(b"{"),)
        self.close_object: Path = (self._punctuation("~}"),)
        # A key's opening quote belongs to the lexeme before it, so that keys differ in their first byte.
        self.first_key: Path = (self._punctuation(f"~{quoting.quote}"),)
        self.next_key: Path = (self._punctuation(f"~,_{quoting.quote}"),)
        self.colon: Path = (self._punctuation("~:_"),)

    def spellings(self, shape: Array | Object) -> Sequence["Notation"]:
        """Return the notations in which a container may be written. Each spells a key or an item in only one way."""
        return (self,)

    def can_write(self, value: Any) -> bool:
        """Tell whether a constant is free of the banned text."""
        if not self._banned:
            return True
        if isinstance(value, dict | list):
            return all(map(self.can_write, [*value, *value.values()] if isinstance(value, dict) else value))
        return not (isinstance(value, str) and self._banned in value)

    def key(self, name: str) -> Lexeme:
        """Return the lexeme of a declared key, without its opening quote."""
        return self._builder.literal(self._spell(name)[1:])

    def other_key(self, keys: Dfa, declared: tuple[str, ...]) -> Lexeme:
        """Return the lexeme of an undeclared key: any of `keys` that is neither declared nor used already."""
        taken = frozenset(self._spell(name)[1:] for name in declared)
        inside = as_json_string(self._unbanned(keys), one_spelling=True, quoting=self._quoting)
        return self._builder.lexeme(inside, taken=taken)

    def scalars(self, shape: Number | String) -> Iterator[Path]:
        """Yield the alternatives that read a number or a string of this shape."""
        if isinstance(shape, Number):
            texts, longest, multiples = numbers(shape, one_spelling=False)
            yield (self._builder.lexeme(as_utf8(texts), most=longest, multiples=multiples),)
        else:
            yield from self._strings(shape)

    def constants(self, values: list[Any]) -> Iterator[Path]:
        """Yield the alternatives that read these values: few for all scalars, and one for each object or array."""
        if scalars := [value for value in values if not isinstance(value, dict | list)]:
            yield from self._scalar_constants(scalars)
        for value in (value for value in values if isinstance(value, dict | list)):
            for notation in self.spellings(Object() if isinstance(value, dict) else Array()):
                yield *self.around[0], *notation._container(value), *self.around[1]

    def distinct_scalars(self, shape: Number | String) -> Iterator[Distinct]:
        """Yield lexemes for items that must not repeat.

        Each value has one spelling, so equal values are equal texts.
        """
        if isinstance(shape, Number):
            texts, longest, _ = numbers(shape, one_spelling=True)
            yield self._builder.lexeme(as_utf8(texts), most=longest, taken=frozenset()), ()
        else:
            yield from map(self._distinct_string, string_bands(without(shape, self._banned), loose=False))

    def distinct_constants(self, values: list[Any]) -> Iterator[Distinct]:
        """Yield lexemes for scalar constants that must not repeat, spelt as `distinct_scalars` spells them."""
        texts = (_plain(value) if isinstance(value, float) else self._spell(value) for value in values)
        yield self._builder.lexeme(self._builder.literal(*texts).automaton, taken=frozenset()), ()

    def _strings(self, shape: String) -> Iterator[Path]:
        # An escape is always at hand, so a model would take it as the way out when the character it wants is banned.
        is_plain = self._is_served and bool(shape.languages)
        piece, quote = string_piece(without(shape, self._banned)), self._builder.literal(self._quoting.quote.encode())
        is_whole = all(isinstance(part, Band) for part in (piece.parts if isinstance(piece, Union) else [piece]))
        spell: Callable[[Dfa], Automaton] = partial(
            as_json_string, one_spelling=is_plain, closes=is_whole, quoting=self._quoting
        )
        inside = as_symbol(self._builder, piece, spell)
        yield (quote, inside) if is_whole else (quote, inside, quote)

    def _distinct_string(self, band: Band) -> Distinct:
        inside = as_json_string(band.texts, one_spelling=True, quoting=self._quoting)
        least, most = band.least and band.least + 1, min(band.most + 1, UNBOUNDED)
        string = with_opening_quote(inside, self._quoting)
        return self._builder.lexeme(string, least=least, most=most, taken=frozenset()), ()

    def _scalar_constants(self, values: list[Any]) -> Iterator[Path]:
        yield (self._builder.literal(*map(self._spell, values)),)

    def _container(self, value: dict[str, Any] | list[Any]) -> Iterator[Symbol]:
        """Yield the symbols of a constant object or array, with the usual whitespace inside it."""
        if isinstance(value, dict):
            yield from self.open_object
            for index, (name, member) in enumerate(value.items()):
                yield from (*(self.next_key if index else self.first_key), self.key(name), *self.colon)
                yield from self._constant(member)
            yield from self.close_object
        else:
            yield self.open_array
            for index, item in enumerate(value):
                yield from [self.comma] * bool(index)
                yield from self._constant(item)
            yield self.close_array if value else self.close_empty_array

    def _constant(self, value: Any) -> Path:
        """Return one way to read a value inside a constant, in a container's own spelling if it has that choice."""
        is_alike = isinstance(value, dict | list) and self in self.inner.spellings(Object())
        return tuple(self._container(value)) if is_alike else next(self.inner.constants([value]))

    def _spell(self, value: Any) -> bytes:
        """Return the one spelling of a scalar."""
        return as_json(value)

    def _unbanned(self, texts: Dfa) -> Dfa:
        return dfa.difference(texts, regex_dfa(f"(?s).*{re.escape(self._banned)}.*")) if self._banned else texts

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


def as_json(value: Any) -> bytes:
    return _encode(value).encode(errors="backslashreplace")


def _plain(number: float) -> bytes:
    return (str(int(exact(number))) if number.is_integer() else format(exact(number), "f")).encode()
