"""Defines shapes, which each constrain one JSON type, and the formulas that combine them.

Two shapes of a type `meet`, or intersect, in one, and the complement of a shape is a union of shapes. What a shape asks
of the values inside it stays an unsolved formula, which keeps every shape finite however the schema recurses. Shapes
are exact: narrowing happens only when they are solved or lowered.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

from compiler_service.frontends.json_schema.document import Schema
from guiderail_shared.grammar.bounds import UNBOUNDED

_Member = TypeVar("_Member")


class Size(NamedTuple):
    """An inclusive range of lengths or counts."""

    least: int = 0
    most: int = UNBOUNDED

    def meet(self, other: "Size") -> "Size":
        return Size(max(self.least, other.least), min(self.most, other.most))

    def holds(self, size: int) -> bool:
        return self.least <= size <= self.most


class Floor(NamedTuple):
    """A lower bound. An upper bound is the floor of the negated number. Of two floors, the greater is the tighter."""

    value: Decimal
    exclusive: bool

    def holds(self, number: Decimal) -> bool:
        return number > self.value if self.exclusive else number >= self.value


class Language(NamedTuple):
    """The strings that a `pattern` or a `format` accepts, or with `holds` false, all others."""

    keyword: str
    source: str
    holds: bool = True


class Contains(NamedTuple):
    """A demand that the number of items from `start` on that fit `value` lies in `times`."""

    value: "AllOf"
    times: Size
    start: int = 0


class Members(NamedTuple):
    """A demand that values fit `value`, under the keys that fit `keys` and are not in `other_than`."""

    keys: "AllOf"
    other_than: frozenset[str]
    value: "AllOf"


class Evaluated(NamedTuple):
    """The members and items that a schema has evaluated, which `unevaluatedProperties` and `unevaluatedItems` skip."""

    names: frozenset[str] = frozenset()
    keys: frozenset["Formula"] = frozenset()
    prefix: int = 0
    items: frozenset["Formula"] = frozenset()

    def join(self, other: "Evaluated") -> "Evaluated":
        prefix = max(self.prefix, other.prefix)
        return Evaluated(self.names | other.names, self.keys | other.keys, prefix, self.items | other.items)


ANY_SIZE = Size()
NO_FLOOR = Floor(Decimal("-Infinity"), False)
UNEVALUATED = Evaluated()


@dataclass(frozen=True, eq=False)
class Constant:
    """The shape of exactly one value."""

    value: Any

    @cached_property
    def identity(self) -> Hashable:
        return identity(self.value)


@dataclass(frozen=True)
class Number:
    integer: bool = False
    floor: Floor = NO_FLOOR
    negated_floor: Floor = NO_FLOOR
    multiple_of: tuple[Decimal, ...] = ()
    no_multiple_of: tuple[Decimal, ...] = ()

    def meet(self, other: Self) -> "Number":
        floors = max(self.floor, other.floor), max(self.negated_floor, other.negated_floor)
        multiples = both(self.multiple_of, other.multiple_of), both(self.no_multiple_of, other.no_multiple_of)
        return Number(self.integer or other.integer, *floors, *multiples)


@dataclass(frozen=True)
class String:
    length: Size = ANY_SIZE
    languages: tuple[Language, ...] = ()
    other_than: frozenset[str] = frozenset()

    def meet(self, other: Self) -> "String":
        languages = both(self.languages, other.languages)
        return String(self.length.meet(other.length), languages, self.other_than | other.other_than)


@dataclass(frozen=True)
class Array:
    """The shape of some arrays. `unique` forbids equal items, and `repeats`, its negation, demands an equal pair."""

    count: Size = ANY_SIZE
    prefix: tuple["AllOf", ...] = ()
    rest: "AllOf" = ()
    contains: tuple[Contains, ...] = ()
    unique: bool = False
    repeats: bool = False

    def item(self, index: int) -> "AllOf":
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def meet(self, other: Self) -> "Array":
        indexes = range(max(len(self.prefix), len(other.prefix)))
        prefix = tuple(both(self.item(index), other.item(index)) for index in indexes)
        rest, contains = both(self.rest, other.rest), both(self.contains, other.contains)
        return Array(
            self.count.meet(other.count),
            prefix,
            rest,
            contains,
            self.unique | other.unique,
            self.repeats | other.repeats,
        )


@dataclass(frozen=True, eq=False)
class Object:
    """The shape of some objects.

    Each of `every` holds for all of its keys, and each of `some` for at least one. `listed` only orders keys.
    """

    count: Size = ANY_SIZE
    properties: Mapping[str, "AllOf"] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    every: tuple[Members, ...] = ()
    some: tuple[Members, ...] = ()
    listed: tuple[str, ...] = ()

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The declared keys, in declared order."""
        return tuple(dict.fromkeys((*self.listed, *self.required, *self.properties)))

    @cached_property
    def demands(self) -> frozenset[object]:
        """Its constraints, as a set. An object that demands all that another does accepts no more than it."""
        values = ((name, formula) for name, formulas in self.properties.items() for formula in formulas)
        return frozenset((self.count, *self.required, *values, *self.every, *((members,) for members in self.some)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Object) and (self.demands, self.names) == (other.demands, other.names)

    def __hash__(self) -> int:
        return hash(self.demands)

    def meet(self, other: Self) -> "Object":
        properties = {**self.properties}
        for name, value in other.properties.items():
            properties[name] = both(properties.get(name, ()), value)
        members = both(self.every, other.every), both(self.some, other.some)
        required, listed = both(self.required, other.required), both(self.listed, other.listed)
        return Object(self.count.meet(other.count), properties, required, *members, listed)


Typed = Number | String | Array | Object
Shape = Constant | Typed

NULL, FALSE, TRUE = Constant(None), Constant(False), Constant(True)
ANYTHING: tuple[Shape, ...] = (Object(), Array(), String(), Number(), TRUE, FALSE, NULL)
SHAPE_OF: dict[type, type] = {dict: Object, list: Array, str: String, int: Number, float: Number}


@dataclass(frozen=True, eq=False)
class Leaf:
    """A formula that is a plain union: any of some constants, and at most one shape of each type."""

    shapes: tuple[Shape, ...]
    evaluated: Evaluated = UNEVALUATED

    @classmethod
    def only_for_its_type(cls, shape: Typed) -> Self:
        """Make a leaf that holds one type to a shape, and lets all values of the other types pass."""
        return cls(tuple(shape if type(other) is type(shape) else other for other in ANYTHING))

    @cached_property
    def typed(self) -> dict[type | None, Any]:
        return {type(shape): shape for shape in self.shapes if not isinstance(shape, Constant)}

    @cached_property
    def constants(self) -> dict[Hashable, Constant]:
        return {shape.identity: shape for shape in self.shapes if isinstance(shape, Constant)}


@dataclass(frozen=True, eq=False)
class Every:
    """The conjunction of its parts."""

    parts: "AllOf"


@dataclass(frozen=True, eq=False)
class Either:
    """The disjunction of its parts."""

    parts: tuple["Formula", ...]
    exclusive: bool = False  # Whether it is known that no value fits two.


class Not(NamedTuple):
    """The negation of a conjunction: at least one of its parts fails."""

    parts: "AllOf"


Formula = Schema | Leaf | Every | Either | Not
AllOf = tuple[Formula, ...]

ALWAYS = Every(())
NEVER = Not(())


def both(first: tuple[_Member, ...], second: tuple[_Member, ...]) -> tuple[_Member, ...]:
    """Concatenate two tuples, keeping once what is in both. For formulas, that is their conjunction."""
    return tuple(dict.fromkeys(first + second)) if first and second else first or second


def identity(value: Any) -> Hashable:
    """Return a key that is equal for values that JSON Schema holds equal: 1 and 1.0, but not 1 and true."""
    match value:
        case dict():
            return frozenset((name, identity(member)) for name, member in value.items())
        case list():
            return "array", *map(identity, value)
        case bool():
            return "boolean", value
        case int() | float():
            return exact(value)
    return None if value is None else str(value)


def exact(number: float) -> Decimal:
    """Return the shortest decimal that gives this float, which is what its schema said."""
    return Decimal(repr(number))
