"""Constraints on one JSON type each. A schema is a union of shapes, and two shapes of a type meet in one.

What a shape asks of the values inside it stays unread, as the subschemas that must all hold. That keeps every shape
finite, however the schema recurses.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple, Self, TypeVar

from compiler_service.json_schema.document import Schema
from shared.bounds import UNBOUNDED

AllOf = tuple[Schema, ...]

_Member = TypeVar("_Member")


class Size(NamedTuple):
    least: int = 0
    most: int = UNBOUNDED

    def meet(self, other: "Size") -> "Size":
        return Size(max(self.least, other.least), min(self.most, other.most))

    def holds(self, size: int) -> bool:
        return self.least <= size <= self.most


ANY_SIZE = Size()


class Floor(NamedTuple):
    """A lower bound. An upper bound is the floor of the negated number. Of two floors, the greater is the tighter."""

    value: Decimal
    exclusive: bool

    def holds(self, number: Decimal) -> bool:
        return number > self.value if self.exclusive else number >= self.value


NO_FLOOR = Floor(Decimal("-Infinity"), False)


class Unenforced(NamedTuple):
    """A keyword that is refused if a value of its type remains possible."""

    what: str
    pointer: str


@dataclass(frozen=True, eq=False)
class Constant:
    """One value, provided that it also fits the shapes in `within`."""

    value: Any
    within: tuple["Typed", ...] = ()


@dataclass(frozen=True)
class Number:
    integer: bool = False
    floor: Floor = NO_FLOOR
    negated_floor: Floor = NO_FLOOR
    unenforced: Unenforced | None = None

    def meet(self, other: Self) -> "Number":
        floors = max(self.floor, other.floor), max(self.negated_floor, other.negated_floor)
        return Number(self.integer or other.integer, *floors, self.unenforced or other.unenforced)


@dataclass(frozen=True)
class String:
    length: Size = ANY_SIZE
    patterns: tuple[str, ...] = ()
    unenforced: Unenforced | None = None

    def meet(self, other: Self) -> "String":
        patterns = both(self.patterns, other.patterns)
        return String(self.length.meet(other.length), patterns, self.unenforced or other.unenforced)


@dataclass(frozen=True)
class Array:
    count: Size = ANY_SIZE
    prefix: tuple[AllOf, ...] = ()
    rest: AllOf = ()
    unenforced: Unenforced | None = None

    def item(self, index: int) -> AllOf:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def meet(self, other: Self) -> "Array":
        indexes = range(max(len(self.prefix), len(other.prefix)))
        prefix = tuple(both(self.item(index), other.item(index)) for index in indexes)
        rest = both(self.rest, other.rest)
        return Array(self.count.meet(other.count), prefix, rest, self.unenforced or other.unenforced)


@dataclass(frozen=True, eq=False)
class Object:
    properties: Mapping[str, AllOf] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    others: AllOf = ()
    unenforced: Unenforced | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The declared keys, in declared order."""
        return both(tuple(self.properties), self.required)

    def member(self, name: str) -> AllOf:
        return self.properties.get(name, self.others)

    def meet(self, other: Self) -> "Object":
        names = both(tuple(self.properties), tuple(other.properties))
        properties = {name: both(self.member(name), other.member(name)) for name in names}
        required, others = both(self.required, other.required), both(self.others, other.others)
        return Object(properties, required, others, self.unenforced or other.unenforced)


Typed = Number | String | Array | Object
Shape = Constant | Typed

NULL, FALSE, TRUE = Constant(None), Constant(False), Constant(True)
ANYTHING: tuple[Shape, ...] = (Object(), Array(), String(), Number(), TRUE, FALSE, NULL)


def both(first: tuple[_Member, ...], second: tuple[_Member, ...]) -> tuple[_Member, ...]:
    return tuple(dict.fromkeys(first + second)) if first and second else first or second
