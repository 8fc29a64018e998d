"""Writes a rule for each set of subschemas that applies to some value. Recursion in a schema is recursion in rules."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from functools import reduce
from typing import Any

from compiler_service.automata import dfa
from compiler_service.automata.spelling import as_json_string, as_utf8
from compiler_service.errors import GrammarError, located
from compiler_service.json_schema import document
from compiler_service.json_schema.algebra import Algebra, refuse_unenforced
from compiler_service.json_schema.numbers import number_dfa
from compiler_service.json_schema.shapes import AllOf, Array, Constant, Number, Object, Shape, String, Typed
from compiler_service.regex.lower import pattern_dfa, regex_dfa
from compiler_service.rules.builder import Builder
from compiler_service.rules.draft import START, Draft
from compiler_service.rules.trim import EmptyGrammarError
from shared.grammar import Call, Lexeme, Symbol
from shared.plan import Options
from shared.snapshot import Snapshot

GAP = 32  # The most whitespace between two JSON tokens.


def lower_schema(source: Any, options: Options, references: Mapping[str, Any]) -> Snapshot:
    return _Lowering(options).run((document.load(source, references),))


class _Lowering:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._algebra = Algebra()
        self._builder = Builder()
        self._values: dict[frozenset[document.Schema], Call] = {}
        self._containers: dict[Shape, Call] = {}
        self._pending: deque[tuple[AllOf, Draft]] = deque()
        # A key's opening quote belongs to the lexeme before it, so that keys differ in their first byte.
        self._first_key, self._next_key = self._punctuation('~"'), self._punctuation('~,_"')
        self._colon, self._comma = self._punctuation("~:_"), self._punctuation("~,_")

    def run(self, root: AllOf) -> Snapshot:
        self._value(root)
        while self._pending:
            schemas, rule = self._pending.popleft()
            with located(schemas[0].pointer if schemas else ""):
                self._write_value(schemas, rule)
        try:
            return self._builder.build()
        except EmptyGrammarError as error:
            cause = self._blame(root, error.productive)
            raise GrammarError("the schema is unsatisfiable: no finite value fits it", cause[0].pointer) from None

    def _value(self, schemas: AllOf) -> Call:
        key = frozenset(schemas)
        if key not in self._values:
            self._pending.append((schemas, self._builder.rule()))
            self._values[key] = self._pending[-1][1].call
        return self._values[key]

    def _write_value(self, schemas: AllOf, rule: Draft) -> None:
        shapes = self._algebra.shapes(schemas)
        end = rule.node(final=True)
        constants = [shape.value for shape in shapes if isinstance(shape, Constant)]
        if scalars := [_spell(value) for value in constants if not isinstance(value, dict | list)]:
            rule.edge(START, self._builder.literal(*scalars), end)
        for value in constants:
            if isinstance(value, dict | list):
                rule.path(START, *self._constant(value), to=end)
        for shape in shapes:
            if not isinstance(shape, Constant):
                rule.path(START, *self._typed(shape), to=end)

    def _typed(self, shape: Typed) -> list[Symbol]:
        refuse_unenforced(shape)
        match shape:
            case Number():
                return [self._builder.lexeme(as_utf8(number_dfa(shape)))]
            case String(length, patterns):
                text = reduce(dfa.intersection, map(pattern_dfa, patterns)) if patterns else dfa.ANY_TEXT
                inside = self._builder.lexeme(as_json_string(text), least=length.least, most=length.most)
                return [self._builder.literal(b'"'), inside]
        if shape not in self._containers:
            rule = self._builder.rule()
            self._containers[shape] = rule.call
            if isinstance(shape, Array):
                self._write_array(shape, rule)
            else:
                self._write_object(shape, rule)
        return [self._containers[shape]]

    def _constant(self, value: Any) -> Iterator[Symbol]:
        """An object or array that an `enum` or `const` fixes, with the usual whitespace inside it."""
        if isinstance(value, dict):
            yield self._builder.literal(b"{")
            for index, (name, member) in enumerate(value.items()):
                yield from (self._next_key if index else self._first_key, self._key(name), self._colon)
                yield from self._constant(member)
            yield self._punctuation("~}")
        elif isinstance(value, list):
            yield self._punctuation("[~") if value else self._builder.literal(b"[")
            for index, item in enumerate(value):
                yield from [self._comma] * bool(index)
                yield from self._constant(item)
            yield self._punctuation("~]")
        else:
            yield self._builder.literal(_spell(value))

    def _write_array(self, shape: Array, rule: Draft) -> None:
        rule.least, rule.most = shape.count
        end = rule.node(final=True)
        before = rule.edge(START, self._punctuation("[~"))
        rule.edge(before, self._builder.literal(b"]"), end)
        for item in (*shape.prefix, shape.rest):
            after = rule.edge(before, self._value(item), ticks=True)
            rule.edge(after, self._punctuation("~]"), end)
            before = rule.edge(after, self._comma)
        rule.edge(before, self._value(shape.rest), after, ticks=True)

    def _write_object(self, shape: Object, rule: Draft) -> None:
        opened, end = rule.edge(START, self._builder.literal(b"{")), rule.node(final=True)
        close = self._punctuation("~}")
        if not shape.required:
            rule.edge(opened, close, end)
        before = rule.edge(opened, self._first_key)
        if self._options.key_order == "declared":
            before = self._write_members_in_order(shape, rule, before, end)
        after = rule.node()
        rule.edge(after, self._next_key, before)
        rule.edge(after, close, end, closes=True)
        if self._options.key_order == "any":
            for mark, name in enumerate(shape.names, 1):
                key = rule.edge(before, self._key(name), mark=mark)
                rule.path(key, self._colon, self._value(shape.member(name)), to=after)
                if name in shape.required:
                    rule.required.add(mark)
        if self._takes_other_keys(shape):
            taken = frozenset(_spell(name)[1:] for name in shape.names)
            other = self._builder.lexeme(as_json_string(dfa.ANY_TEXT, one_spelling=True), taken=taken)
            rule.path(before, other, self._colon, self._value(shape.others), to=after)

    def _write_members_in_order(self, shape: Object, rule: Draft, before: int, end: int) -> int:
        """Returns the node that comes before the first undeclared key."""
        missing = set(shape.required)
        for name in shape.names:
            after = rule.path(before, self._key(name), self._colon, self._value(shape.member(name)))
            following = rule.edge(after, self._next_key)
            if name not in missing:
                rule.edge(before, None, following)
            missing.discard(name)
            if not missing:
                rule.edge(after, self._punctuation("~}"), end)
            before = following
        return before

    def _takes_other_keys(self, shape: Object) -> bool:
        if self._options.extra_keys == "auto":
            return bool(shape.others) or not shape.properties
        return self._options.extra_keys == "allow"

    def _key(self, name: str) -> Lexeme:
        return self._builder.literal(_spell(name)[1:])

    def _punctuation(self, template: str) -> Lexeme:
        """`~` is a gap that only flexible whitespace fills, and `_` one where `json.dumps` has a space."""
        if self._options.whitespace != "flexible":
            space = " " if self._options.whitespace == "spaced" else ""
            return self._builder.literal(template.replace("~", "").replace("_", space).encode())
        pattern = "".join(rf"[ \t\n\r]{{0,{GAP}}}" if char in "~_" else f"\\{char}" for char in template)
        return self._builder.lexeme(as_utf8(regex_dfa(pattern)))

    def _blame(self, schemas: AllOf, productive: frozenset[int]) -> AllOf:
        """Descend through required values that nothing fits, to the innermost."""
        seen = set()
        while schemas not in seen:
            seen.add(schemas)
            match self._algebra.shapes(schemas):
                case [Object() as shape]:
                    needed = [shape.member(name) for name in shape.required]
                case [Array() as shape]:
                    needed = [*shape.prefix, shape.rest][: shape.count.least]
                case _:
                    break
            schemas = next((inner for inner in needed if self._value(inner).rule not in productive), schemas)
        return schemas


def _spell(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
