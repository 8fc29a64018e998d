"""Writes the rule for an object, as a graph whose size does not grow with the number of orders that its keys may take.

The rule alternates between two kinds of node: *before* a key, its opening quote already read, and *after* a value.
Members in a fixed order form a chain of such nodes. Those that may come in any order loop between one pair, and a mark
keeps each from coming twice. With the properties a, b and c, of which b is optional, and no other keys:

    key_order   the rule                  marks                             the keys of a reply
    declared    { a b? c }                none                              ac abc
    any         { (a | b | c)+ }          a=1 b=2 c=3; } needs 1 and 3      ac ca abc acb bac bca cab cba
    auto        { b* a b* c b* }          b=2, in all three loops           ac bac abc acb

Required members do not tick, so the rule's bounds count only the others: `maxProperties: 2` would allow no tick here.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from compiler_service import limits
from compiler_service.automata import dfa
from compiler_service.automata.dfa import Dfa
from compiler_service.errors import GrammarError
from compiler_service.frontends.json_schema.notation import Notation
from compiler_service.frontends.json_schema.shapes import AllOf, Object, both
from compiler_service.frontends.json_schema.strings import keys_dfa
from compiler_service.frontends.json_schema.values import SchemaLowering
from compiler_service.rules.mutable_rule import START, MutableRule
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.grammar.rules import Lexeme, RuleCall
from guiderail_shared.parser.distinct import has_texts

_PLENTY = 1_000  # Keys of one kind, such that no reply uses them all up.


class _Member(NamedTuple):
    """A key and its value, with what the key's edge carries. A `mark` of 0 is none."""

    key: Lexeme
    value: RuleCall
    ticks: bool  # Whether it is optional.
    mark: int


def write_object(
    values: SchemaLowering, shape: Object, notation: Notation, rule: MutableRule, tail: Collection[str]
) -> None:
    """Write the rule for an object of this shape. With `key_order="auto"`, the properties in `tail` stay last."""
    required = len(shape.required) + bool(shape.some)
    if required > shape.count.most:
        return
    rule.least = max(shape.count.least - required, 0)
    rule.most = shape.count.most - required if shape.count.most < UNBOUNDED else UNBOUNDED
    _ObjectWriter(values, shape, notation, rule).write(tail)


class _ObjectWriter:
    def __init__(self, values: SchemaLowering, shape: Object, notation: Notation, rule: MutableRule) -> None:
        self._values = values
        self._notation = notation
        self._shape = shape
        self._rule = rule
        self._end = rule.node(final=True)
        self._order = values.options.key_order
        if self._order == "auto" and not self._affords_any_place():
            values.warn("the schema has so many required and optional keys that these keep their declared order")
            self._order = "declared"

    def _affords_any_place(self) -> bool:
        """Tell whether the schema's budget allows writing each optional key after each required one.

        The budget is charged for that, unless the object needs only a few such places for each key.
        """
        shape = self._shape
        places = len(shape.required) * (len(shape.names) - len(shape.required) + 1)
        if places <= limits.FREE_KEY_PLACES * len(shape.names):
            return True
        self._values.key_places += places
        return self._values.key_places <= limits.KEY_PLACES

    def write(self, tail: Collection[str]) -> None:
        shape, rule, notation = self._shape, self._rule, self._notation
        opened = rule.path(START, *notation.open_object)
        if not shape.required and not shape.some:
            rule.path(opened, *notation.close_object, to=self._end)
        before, declared, others = rule.path(opened, *notation.first_key), self._declared(), list(self._others())
        if shape.some:
            rule.required.add(len(shape.names) + 1)
        if self._order == "declared":
            before = self._chain(before, [*declared.values()], may_end=not shape.some)
            self._may_end(self._loop(before, others))
        elif self._order == "any":
            rule.required |= {declared[name].mark for name in shape.required}
            self._may_end(self._loop(before, [*declared.values(), *others]))
        else:
            last = [declared.pop(name) for name in shape.names if name in tail]
            self._required_in_order(before, [*declared.values()], others, last)

    def _required_in_order(self, before: int, core: list[_Member], others: list[_Member], tail: list[_Member]) -> None:
        """Write a chain of the required members, with a loop of the optional ones in each gap, and then the tail."""
        rule, optional = self._rule, [*(member for member in core if member.ticks), *others]
        after = self._loop(before, optional)
        for member in (member for member in core if not member.ticks):
            after = self._loop(following := rule.node(), optional)
            self._write(member, before, after)
            before = following
        if all(member.ticks for member in tail):
            self._may_end(after)
        if tail:
            self._chain(rule.edge(before, None, closes=True), tail, may_end=True)

    def _chain(self, before: int, members: Sequence[_Member], *, may_end: bool) -> int:
        """Write members in this order. Returns the node before whatever key follows them."""
        rule, missing = self._rule, sum(not member.ticks for member in members)
        for member in members:
            self._write(member, before, after := rule.node())
            following = rule.path(after, *self._notation.next_key)
            if member.ticks:
                rule.edge(before, None, following)
            missing -= not member.ticks
            if may_end and not missing:
                rule.path(after, *self._notation.close_object, to=self._end)
            before = following
        return before

    def _loop(self, before: int, members: Sequence[_Member]) -> int:
        """Write members that may come in any order. Returns the node after each."""
        after = self._rule.node()
        self._rule.path(after, *self._notation.next_key, to=before)
        for member in members:
            self._write(member, before, after)
        return after

    def _may_end(self, after: int) -> None:
        self._rule.path(after, *self._notation.close_object, to=self._end, closes=True)

    def _write(self, member: _Member, before: int, after: int) -> None:
        key = self._rule.edge(before, member.key, ticks=member.ticks, mark=member.mark)
        self._rule.path(key, *self._notation.colon, member.value, to=after)

    def _declared(self) -> dict[str, _Member]:
        values, required, members = self._values, set(self._shape.required), {}
        for mark, name in enumerate(self._shape.names, 1):
            if not self._notation.can_write(name):
                raise GrammarError(f"this model's tool calls have no way to write the key {name!r}")
            value = values.call(values.membership.member(self._shape, name, loose=False), self._notation.inner)
            is_fixed = self._order == "declared" or (self._order == "auto" and name in required)
            members[name] = _Member(self._notation.key(name), value, name not in required, 0 if is_fixed else mark)
        return members

    def _takes_other_keys(self) -> bool:
        shape = self._shape
        if self._values.options.extra_keys == "auto":
            return bool(shape.every or shape.some) or not shape.listed or shape.count.least > len(shape.names)
        return self._values.options.extra_keys == "allow"

    def _others(self) -> Iterator[_Member]:
        """Yield the undeclared members: one for each class of keys, and a marked one where it can satisfy `some`."""
        shape, values = self._shape, self._values
        if not self._takes_other_keys():
            if shape.some or shape.count.least > len(shape.names):
                values.warn("the object needs keys that the schema never names, and extra_keys is 'declared'")
            return
        wanted = keys_dfa(values.membership.reader, tuple(key for one in shape.some for key in one.keys), loose=False)
        if len(shape.some) > 1:
            values.warn("several undeclared keys could satisfy the negations here, but one is made to satisfy them all")

        def member(keys: Dfa, formulas: AllOf, at_least: int, mark: int = 0) -> Iterator[_Member]:
            key = self._notation.other_key(keys, shape.names)
            if at_least > 1 and not has_texts((key,), at_least):
                values.warn("a kind of undeclared key is left out, since a reply could run out of such keys")
            else:
                yield _Member(key, values.call(formulas, self._notation.inner), not mark, mark)

        # Once declared keys have been passed over, undeclared ones alone must be able to make up the count.
        may_skip = self._order == "declared" and len(shape.names) > len(shape.required)
        for keys, formulas in self._key_classes():
            yield from member(keys, formulas, self._rule.least if may_skip else 0)
            if keys is dfa.ANY_TEXT and shape.count.most == UNBOUNDED:
                values.advise("any key is allowed: set additionalProperties to false, or limit maxProperties")
            if shape.some and (both_kinds := dfa.intersection(keys, wanted)).finals:
                witness = reduce(both, (one.value for one in shape.some), formulas)
                yield from member(both_kinds, witness, _PLENTY, mark=len(shape.names) + 1)

    def _key_classes(self) -> list[tuple[Dfa, AllOf]]:
        """Split the undeclared keys by what their values must fit.

        A doubtful key must fit all that it might have to.
        """
        classes: list[tuple[Dfa, AllOf]] = [(dfa.ANY_TEXT, ())]
        for members in sorted(self._shape.every, key=lambda members: bool(members.keys)):
            covered = keys_dfa(self._values.membership.reader, members.keys, loose=True)
            split = []
            for keys, formulas in classes:
                if not self._values.solver.is_empty(both(formulas, members.value)):
                    split.append((dfa.intersection(keys, covered), both(formulas, members.value)))
                if members.keys:
                    split.append((dfa.difference(keys, covered), formulas))
            classes = [(keys, formulas) for keys, formulas in split if keys.finals]
            limits.KEY_CLASSES.check(len(classes))
        return classes
