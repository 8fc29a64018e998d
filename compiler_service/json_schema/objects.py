"""Writes the rule for an object. Required members do not tick, so the rule's bounds count only the others."""

from functools import reduce

from compiler_service import limits
from compiler_service.automata import dfa
from compiler_service.automata.dfa import Dfa
from compiler_service.json_schema.shapes import AllOf, Object, both
from compiler_service.json_schema.strings import keys_dfa
from compiler_service.json_schema.values import Values
from compiler_service.rules.draft import START, Draft
from shared.bounds import UNBOUNDED
from shared.distinct import has_texts

_PLENTY = 1_000  # Keys of one kind, such that no reply uses them all up.


def write_object(values: Values, shape: Object, rule: Draft) -> None:
    required = len(shape.required) + bool(shape.some)
    if required > shape.count.most:
        return
    rule.least = max(shape.count.least - required, 0)
    rule.most = shape.count.most - required if shape.count.most < UNBOUNDED else UNBOUNDED
    _Writer(values, shape, rule).write()


class _Writer:
    def __init__(self, values: Values, shape: Object, rule: Draft) -> None:
        self._values = values
        self._notation = values.notation
        self._shape = shape
        self._rule = rule
        self._end = rule.node(final=True)

    def write(self) -> None:
        shape, rule, notation = self._shape, self._rule, self._notation
        opened = rule.edge(START, notation.open_object)
        if not shape.required and not shape.some:
            rule.edge(opened, notation.close_object, self._end)
        before = rule.edge(opened, notation.first_key)
        if self._values.options.key_order == "declared":
            before = self._in_order(before)
        after = rule.node()
        rule.edge(after, notation.next_key, before)
        rule.edge(after, notation.close_object, self._end, closes=True)
        if self._values.options.key_order == "any":
            required = set(shape.required)
            for mark, name in enumerate(shape.names, 1):
                self._declared(name, before, after, ticks=name not in required, mark=mark)
                rule.required |= {mark} if name in required else set()
        if shape.some:
            rule.required.add(len(shape.names) + 1)
        if self._takes_other_keys():
            self._others(before, after)
        elif shape.some or shape.count.least > len(shape.names):
            self._values.warn("the object needs keys that the schema never names, and extra_keys is 'declared'")

    def _in_order(self, before: int) -> int:
        """Returns the node that comes before the first undeclared key."""
        rule, missing = self._rule, set(self._shape.required)
        for name in self._shape.names:
            after = rule.node()
            self._declared(name, before, after, ticks=name not in missing)
            following = rule.edge(after, self._notation.next_key)
            if name not in missing:
                rule.edge(before, None, following)
            missing.discard(name)
            if not missing and not self._shape.some:
                rule.edge(after, self._notation.close_object, self._end)
            before = following
        return before

    def _declared(self, name: str, before: int, after: int, *, ticks: bool, mark: int = 0) -> None:
        value = self._values.call(self._values.membership.member(self._shape, name, loose=False))
        key = self._rule.edge(before, self._notation.key(name), ticks=ticks, mark=mark)
        self._rule.path(key, self._notation.colon, value, to=after)

    def _takes_other_keys(self) -> bool:
        shape = self._shape
        if self._values.options.extra_keys == "auto":
            return bool(shape.every or shape.some) or not shape.listed or shape.count.least > len(shape.names)
        return self._values.options.extra_keys == "allow"

    def _others(self, before: int, after: int) -> None:
        shape, rule, values = self._shape, self._rule, self._values
        wanted = keys_dfa(values.membership.reader, tuple(key for one in shape.some for key in one.keys), loose=False)
        if len(shape.some) > 1:
            values.warn("several undeclared keys could satisfy the negations here, but one is made to satisfy them all")

        def member(keys: Dfa, formulas: AllOf, at_least: int, mark: int = 0) -> None:
            key = self._notation.other_key(keys, shape.names)
            if at_least > 1 and not has_texts((key,), at_least):
                values.warn("a kind of undeclared key is left out, since a reply could run out of such keys")
            else:
                source = rule.edge(before, key, ticks=not mark, mark=mark)
                rule.path(source, self._notation.colon, values.call(formulas), to=after)

        # Once declared keys have been passed over, undeclared ones alone must be able to make up the count.
        may_skip = values.options.key_order == "declared" and len(shape.names) > len(shape.required)
        for keys, formulas in self._key_classes():
            member(keys, formulas, rule.least if may_skip else 0)
            if keys is dfa.ANY_TEXT and shape.count.most == UNBOUNDED:
                values.advise("any key is allowed: set additionalProperties to false, or limit maxProperties")
            if shape.some and (both_kinds := dfa.intersection(keys, wanted)).finals:
                witness = reduce(both, (one.value for one in shape.some), formulas)
                member(both_kinds, witness, _PLENTY, mark=len(shape.names) + 1)

    def _key_classes(self) -> list[tuple[Dfa, AllOf]]:
        """Undeclared keys, split by what their values must fit. A doubtful key must fit all that it might have to."""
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
