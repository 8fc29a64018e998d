"""The notations other than JSON in which models write arguments. `guiderail_shared.grammar.syntax` shows them.

Each allows the spellings that templates and models use, such as both `True` and `true`. Where keys or items must not
repeat they are compared as texts, so there one container keeps to one spelling.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from compiler_service.automata import dfa
from compiler_service.automata.bands import Band
from compiler_service.automata.dfa import Dfa
from compiler_service.automata.spelling import Quoting, as_utf8
from compiler_service.errors import GrammarError
from compiler_service.frontends.json_schema.notation import GAP, Distinct, Notation, Path, as_json
from compiler_service.frontends.json_schema.shapes import Array, Number, Object, String
from compiler_service.frontends.json_schema.strings import string_piece, without
from compiler_service.frontends.regex.lower import regex_dfa
from compiler_service.frontends.regex.pieces import as_symbol
from compiler_service.rules.builder import Builder
from guiderail_shared.grammar.automaton import ACCEPTS, Automaton
from guiderail_shared.grammar.rules import Lexeme, Special, Symbol
from guiderail_shared.grammar.source import CompileOptions
from guiderail_shared.grammar.syntax import ArgumentSyntax, split_at_tokens

_BLANKS = rf"[ \t\n\r]{{0,{GAP}}}"
_SURROGATE = re.compile("[\ud800-\udfff]")


def notation_for(builder: Builder, options: CompileOptions) -> Notation:
    """Return the notation of a schema's root."""
    if not (syntax := options.syntax):
        return Notation(builder, options)
    return {"python": _Keywords, "gemma": _GemmaArguments, "tags": _Tags}[syntax.style](builder, options, syntax)


class _PythonContainer(Notation):
    """A dict or a list, whose keys or distinct items all have one kind of quote."""

    def __init__(self, builder: Builder, options: CompileOptions, inner: "_PythonValue", quote: str) -> None:
        super().__init__(builder, options, inner._banned, Quoting(quote, is_python=True))
        self.inner, self.in_sets = inner, inner.in_sets

    def _spell(self, value: Any) -> bytes:
        if self._quoting.quote == '"':
            return as_json(value)
        if not isinstance(value, str):
            return _words(value)[-1]
        requoted = {b'\\"': b'"', b"'": b"\\'"}
        return b"'%s'" % re.sub(rb"\\.|'", lambda found: requoted.get(found[0], found[0]), as_json(value)[1:-1])


class _PythonValue(Notation):
    """A Python literal, or JSON, or any mixture of the two."""

    def __init__(self, builder: Builder, options: CompileOptions, banned: str = "") -> None:
        super().__init__(builder, options, banned)
        self.in_sets = Notation(builder, options, banned)
        self._quoted = [_PythonContainer(builder, options, self, quote) for quote in "\"'"]

    def spellings(self, shape: Array | Object) -> Sequence[Notation]:
        return self._quoted if isinstance(shape, Object) or shape.unique else self._quoted[:1]

    def _strings(self, shape: String) -> Iterator[Path]:
        return (path for one in self._quoted for path in one._strings(shape))

    def _scalar_constants(self, values: list[Any]) -> Iterator[Path]:
        yield (self._builder.literal(*(one._spell(value) for one in self._quoted for value in values)),)


class _Arguments(Notation):
    """Lets the root be only an object."""

    def spellings(self, shape: Array | Object) -> Sequence[Notation]:
        return (self,) if isinstance(shape, Object) else ()

    def scalars(self, shape: Number | String) -> Iterator[Path]:
        return iter(())

    def _scalar_constants(self, values: list[Any]) -> Iterator[Path]:
        return iter(())

    def _constant(self, value: Any) -> Path:
        return next(self.inner.constants([value]))


class _BareKeys(Notation):
    """Writes a key without quotes, up to its `_sign`. A declared key that could be misread so is a JSON string."""

    _sign: str
    _bare = r"""[^\x00-\x20"'<(){}\[\],:=][^\x00-\x1f"%s]*"""
    _breaks = r"(){}\[\],"  # A model means these as punctuation, so no undeclared key holds them.

    def key(self, name: str) -> Lexeme:
        return self._builder.literal(self._key_text(name))

    def other_key(self, keys: Dfa, declared: tuple[str, ...]) -> Lexeme:
        bare = dfa.intersection(self._unbanned(keys), regex_dfa(self._bare % (self._breaks + self._sign)))
        return self._builder.lexeme(_followed_by(bare, self._sign), taken=frozenset(map(self._key_text, declared)))

    def _key_text(self, name: str) -> bytes:
        is_bare = re.fullmatch(self._bare % self._sign, name) and not _SURROGATE.search(name)
        return (name.encode() if is_bare else as_json(name)) + self._sign.encode()


class _Keywords(_Arguments, _BareKeys):
    """Python's keyword arguments, with their parentheses."""

    _sign = "="
    _breaks = _BareKeys._breaks + " "

    def __init__(self, builder: Builder, options: CompileOptions, _syntax: ArgumentSyntax) -> None:
        super().__init__(builder, options)
        self.inner = _PythonValue(builder, options)
        self.open_object, self.close_object = (builder.literal(b"("),), (self._punctuation("~)"),)
        self.first_key = self.colon = (self._punctuation("~"),)
        self.next_key = (self.comma,)


class _Raw(Notation):
    """What the notations with raw strings share."""

    def __init__(self, builder: Builder, options: CompileOptions, syntax: ArgumentSyntax) -> None:
        super().__init__(builder, options, syntax.after_value)
        self._syntax = syntax

    def can_write(self, value: Any) -> bool:
        return super().can_write(value) and not (isinstance(value, str) and _SURROGATE.search(value))

    def _fixed(self, text: str, *, has_gap: bool = False) -> Path:
        """Return the symbols that read a fixed text and, if it `has_gap`, any whitespace after it."""
        parts = list(split_at_tokens(text, self._syntax.tokens))
        last = parts.pop()[0] if has_gap and parts and not parts[-1][1] else ""
        path = [Special(part) if is_token else self._builder.literal(part.encode()) for part, is_token in parts]
        gap = [self._builder.lexeme(as_utf8(regex_dfa(re.escape(last) + _BLANKS)))] if has_gap else []
        return *path, *gap

    def _raw(self, shape: String, *, not_last: str = "") -> Symbol:
        """Return the symbol that reads the strings of a shape as they are, but for those that end with `not_last`."""
        narrowed = without(without(shape, self._banned), not_last, only_last=True)
        return as_symbol(self._builder, string_piece(narrowed))


class _Gemma(_Raw, _BareKeys):
    """Gemma's values: JSON's brackets, with bare keys, and raw strings between two marks."""

    _sign = ":"

    def __init__(self, builder: Builder, options: CompileOptions, syntax: ArgumentSyntax) -> None:
        is_spaced = options.whitespace == "spaced"  # That means the model's usual layout, and Gemma's has no spaces.
        super().__init__(builder, options.model_copy(update={"whitespace": "compact"} if is_spaced else {}), syntax)
        self.in_sets = Notation(builder, options, self._banned)
        self.first_key = self.colon = (self._punctuation("~"),)
        self.next_key, self._quote = (self.comma,), self._fixed(syntax.after_value)

    def distinct_constants(self, values: list[Any]) -> Iterator[Distinct]:
        if strings := [value.encode() for value in values if isinstance(value, str)]:
            yield self._builder.lexeme(self._builder.literal(*strings).automaton, taken=frozenset()), self._quote
        if others := [value for value in values if not isinstance(value, str)]:
            yield from super().distinct_constants(others)

    def _strings(self, shape: String) -> Iterator[Path]:
        yield *self._quote, self._raw(shape), *self._quote

    def _distinct_string(self, band: Band) -> Distinct:
        return self._builder.lexeme(
            as_utf8(band.texts), least=band.least, most=band.most, taken=frozenset()
        ), self._quote

    def _scalar_constants(self, values: list[Any]) -> Iterator[Path]:
        if strings := [value.encode() for value in values if isinstance(value, str)]:
            yield *self._quote, self._builder.literal(*strings), *self._quote
        if others := [word for value in values if not isinstance(value, str) for word in _words(value)]:
            yield (self._builder.literal(*others),)


class _GemmaArguments(_Arguments, _Gemma):
    def __init__(self, builder: Builder, options: CompileOptions, syntax: ArgumentSyntax) -> None:
        super().__init__(builder, options, syntax)
        self.inner = _Gemma(builder, options, syntax)


class _Tags(_Arguments, _Raw):
    """An element for each argument, with nothing around them but whitespace."""

    def __init__(self, builder: Builder, options: CompileOptions, syntax: ArgumentSyntax) -> None:
        super().__init__(builder, options, syntax)
        self.inner = _TaggedValue(builder, options, syntax)
        self.open_object, self.close_object = self._fixed("", has_gap=True), ()
        self.first_key = self.next_key = self._fixed(syntax.before_key)
        self.colon = self._fixed(syntax.after_key, has_gap=syntax.has_value_tag)

    def key(self, name: str) -> Lexeme:
        if self._syntax.after_key in name:
            raise GrammarError(f"this model's tool calls have no way to write the key {name!r}")
        return self._builder.literal(name.encode())

    def other_key(self, keys: Dfa, declared: tuple[str, ...]) -> Lexeme:
        plain = dfa.intersection(keys, regex_dfa(rf"[^\x00-\x1f<{re.escape(self._syntax.after_key[0])}]+"))
        return self._builder.lexeme(as_utf8(plain), taken=frozenset(name.encode() for name in declared))


class _TaggedValue(_Raw):
    """The value of an element, with the tags around it: a raw string, or any other type as a literal."""

    def __init__(self, builder: Builder, options: CompileOptions, syntax: ArgumentSyntax) -> None:
        super().__init__(builder, options, syntax)
        self._literal = _PythonValue(builder, options, self._banned)
        self._open = self._fixed(syntax.before_string + syntax.padding)
        self._close = self._fixed(syntax.after_value, has_gap=True)
        self._padded_close = self._fixed(syntax.padding + syntax.after_value, has_gap=True)
        before, after = self._fixed(syntax.before_other + syntax.padding), self._fixed("", has_gap=True)
        self.around = before, (*after, *self._close)

    def spellings(self, shape: Array | Object) -> Sequence[Notation]:
        return self._literal.spellings(shape)

    def scalars(self, shape: Number | String) -> Iterator[Path]:
        if isinstance(shape, Number):
            yield from ((*self.around[0], *path, *self.around[1]) for path in self._literal.scalars(shape))
            return
        yield *self._open, self._raw(shape), *self._padded_close
        if padding := self._syntax.padding:  # A reader strips it if it is there, so then the string may not end so.
            yield *self._open, self._raw(shape, not_last=padding), *self._close

    def _scalar_constants(self, values: list[Any]) -> Iterator[Path]:
        strings, padding = [value for value in values if isinstance(value, str)], self._syntax.padding
        texts = [text + padding for text in strings] + [text for text in strings if not text.endswith(padding)]
        if texts:
            yield *self._open, self._builder.literal(*map(str.encode, texts)), *self._close
        if others := [value for value in values if not isinstance(value, str)]:
            yield from ((*self.around[0], *path, *self.around[1]) for path in self._literal.constants(others))


def _words(value: Any) -> list[bytes]:
    """Return how JSON and Python write a scalar that is not a string."""
    return [as_json(value), repr(value).encode()] if value is None or isinstance(value, bool) else [as_json(value)]


@lru_cache(maxsize=64)
def _followed_by(texts: Dfa, sign: str) -> Automaton:
    """Spell texts in UTF-8, each followed by an ASCII sign that none of them holds."""
    inside, arc = as_utf8(texts), (ord(sign), ord(sign), len(as_utf8(texts)))
    arcs = [sorted([*inside.arcs(state), *[arc] * (state in texts.finals)]) for state in range(len(inside))]
    return Automaton.from_arcs([*arcs, []], [*[0] * len(inside), ACCEPTS])
