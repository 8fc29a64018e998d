"""Reads a schema as a formula. Every combinator becomes intersection, union and complement, and nothing is solved."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator

from compiler_service import limits
from compiler_service.errors import GrammarError, located
from compiler_service.frontends.json_schema.document import Schema
from compiler_service.frontends.json_schema.keywords import Keywords
from compiler_service.frontends.json_schema.shapes import (
    ALWAYS,
    NEVER,
    UNEVALUATED,
    AllOf,
    Array,
    Constant,
    Either,
    Evaluated,
    Every,
    Formula,
    Leaf,
    Members,
    Not,
    Object,
)
from compiler_service.rules.findings import Findings

Ways = dict[Evaluated, Formula]  # For each outcome of annotation, a condition under which at least that is evaluated.


class FormulaReader:
    """Reads each subschema as a formula, once."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._formulas: dict[Schema, Formula] = {}
        self._ways_of: dict[Formula, Ways] = {}
        self._one_of_depths: dict[Formula, int] = {}
        self._reading: list[Schema] = []

    def formula(self, schema: Schema) -> Formula:
        """Return a subschema's formula.

        A `Schema` is left in it only inside a shape, where it applies to an inner value.
        """
        if schema not in self._formulas:
            if schema in self._reading:
                raise GrammarError("the schema refers to itself without describing a value", schema.pointer)
            self._reading.append(schema)
            with located(schema.pointer):
                limits.COMBINATOR_DEPTH.check(len(self._reading))
                self._formulas[schema] = self._read(schema)
            self._reading.pop()
        return self._formulas[schema]

    def _read(self, schema: Schema) -> Formula:
        if isinstance(schema.contents, bool):
            return ALWAYS if schema.contents else NEVER
        keywords = Keywords(schema, self._findings)
        if keywords.is_only_ref:
            return self.formula(schema.target("$ref", keywords.get("$ref", str)))
        # The schema's own keywords come first, since they cheaply rule out many branches of the others.
        parts: AllOf = (keywords.leaf(), *(part for name in keywords.values for part in self._parts(keywords, name)))
        if keywords.values.keys() & {"unevaluatedProperties", "unevaluatedItems"}:
            parts += (self._unevaluated(keywords, Every(parts)),)
        return parts[0] if len(parts) == 1 else Every(parts)

    def _parts(self, keywords: Keywords, keyword: str) -> Iterator[Formula]:
        """Yield the formulas for one keyword. They come in the order of the text, which decides the order of keys."""
        schema, value = keywords.schema, keywords.values[keyword]
        match keyword:
            case "properties":
                yield Leaf.only_for_its_type(Object(listed=tuple(value)))
            case "$ref" | "$dynamicRef" | "$recursiveRef":
                yield self.formula(schema.target(keyword, keywords.get(keyword, str)))
            case "const":
                yield Leaf((Constant(value),))
            case "enum":
                yield Leaf(tuple(map(Constant, keywords.get(keyword, list))))
            case "allOf":
                yield from self._branches(keywords, keyword)
            case "anyOf":
                yield Either(self._branches(keywords, keyword))
            case "oneOf":
                yield self._exactly_one(self._branches(keywords, keyword))
            case "not":
                yield Not((self.formula(schema.child(keyword)),))
            case "if":
                test, then, otherwise = (self._optional(keywords, name) for name in ("if", "then", "else"))
                yield Either((Every((*test, *then)), Every((Not(test), *otherwise))), exclusive=True)
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                for name in keywords.get(keyword, dict):
                    yield self._dependency(keywords, keyword, name)

    def _exactly_one(self, branches: AllOf) -> Formula:
        depth = 1 + max(map(self._one_of_depth, branches))
        # A branch is solved both as it is and negated, so each level doubles the work.
        limits.ONE_OF_DEPTH.check(depth)
        alone = (
            Every((branch, Not((Either(rest),)))) for branch, rest in zip(branches, _overlapping(branches), strict=True)
        )
        result = Either(tuple(alone), exclusive=True)
        self._one_of_depths[result] = depth
        return result

    def _one_of_depth(self, formula: Formula) -> int:
        if isinstance(formula, Every | Either | Not) and formula not in self._one_of_depths:
            self._one_of_depths[formula] = max(map(self._one_of_depth, formula.parts), default=0)
        return self._one_of_depths.get(formula, 0)

    def _optional(self, keywords: Keywords, keyword: str) -> AllOf:
        return (self.formula(keywords.schema.child(keyword)),) if keyword in keywords.values else ()

    def _branches(self, keywords: Keywords, keyword: str) -> AllOf:
        if not (count := len(keywords.get(keyword, list))):
            raise keywords.invalid(keyword, "an array of at least one schema")
        return tuple(self.formula(keywords.schema.child(keyword, index)) for index in range(count))

    def _dependency(self, keywords: Keywords, keyword: str, name: str) -> Formula:
        value = keywords.values[keyword][name]
        if keyword == "dependentRequired" or (keyword == "dependencies" and isinstance(value, list)):
            present: Formula = Leaf(
                (Object(required=keywords.names([name, *keywords.names(value, keyword)], keyword)),)
            )
        else:
            present = Every((Leaf((Object(required=(name,)),)), self.formula(keywords.schema.child(keyword, name))))
        return Either((Leaf.only_for_its_type(Object(properties={name: (NEVER,)})), present), exclusive=True)

    def _unevaluated(self, keywords: Keywords, others: Formula) -> Formula:
        """Return the formula for `unevaluatedProperties` and `unevaluatedItems`, given the `others` beside them.

        Evaluating more only makes a value easier to accept, so it is enough that one way to evaluate it passes.
        """
        members, items = keywords.subschema("unevaluatedProperties"), keywords.subschema("unevaluatedItems")
        branches = []
        for done, condition in self._ways(others).items():
            parts = [condition]
            if members and ALWAYS not in done.keys:
                rest = Members(tuple(Not((keys,)) for keys in done.keys), done.names, members)
                parts.append(Leaf.only_for_its_type(Object(every=(rest,))))
            if items and ALWAYS not in done.items:
                item = (Either((*done.items, *items)),) if done.items else items
                parts.append(Leaf.only_for_its_type(Array(prefix=((),) * done.prefix, rest=item)))
            branches.append(Every(tuple(parts)))
        result = Either(tuple(branches))
        self._ways_of[result] = {
            Evaluated(keys=frozenset([ALWAYS] * len(members)), items=frozenset([ALWAYS] * len(items))): ALWAYS
        }
        return result

    def _ways(self, formula: Formula) -> Ways:
        """Return what a formula that holds may have evaluated, each outcome with its condition."""
        if formula not in self._ways_of:
            ways: Ways = {formula.evaluated if isinstance(formula, Leaf) else UNEVALUATED: ALWAYS}
            if isinstance(formula, Every):
                for part in formula.parts:
                    ways = _joined(ways, self._ways(part))
            elif isinstance(formula, Either) and formula.exclusive:
                ways = _merged(
                    [(UNEVALUATED, ALWAYS), *(way for part in formula.parts for way in self._if_it_holds(part))]
                )
            elif isinstance(formula, Either):
                for part in formula.parts:
                    ways = _joined(ways, {**dict(self._if_it_holds(part)), UNEVALUATED: ALWAYS})
            self._ways_of[formula] = ways
        return self._ways_of[formula]

    def _if_it_holds(self, formula: Formula) -> Iterator[tuple[Evaluated, Formula]]:
        return ((done, Every((formula, condition))) for done, condition in self._ways(formula).items())


def _overlapping(branches: AllOf) -> Iterator[AllOf]:
    """Yield for each branch the others that could share a value with it, so that a list of constants costs no pairs."""
    lists = [_listed_values(branch) for branch in branches]
    unlisted, holders = {index for index, values in enumerate(lists) if values is None}, defaultdict(list)
    for index, values in enumerate(lists):
        for value in values or ():
            holders[value].append(index)
    pairs = 0
    for index, values in enumerate(lists):
        others = range(len(branches)) if values is None else sorted(unlisted.union(*map(holders.__getitem__, values)))
        pairs += len(others)
        limits.MERGES.check(pairs)
        yield tuple(branches[other] for other in others if other != index)


def _listed_values(formula: Formula) -> Collection[Hashable] | None:
    """Return the identities of all the values that could fit, if the schema itself lists them."""
    parts = formula.parts if isinstance(formula, Every) else ()
    return next((part.constants for part in parts if isinstance(part, Leaf) and not part.typed), None)


def _joined(ours: Ways, theirs: Ways) -> Ways:
    return _merged([(a.join(b), Every((x, y))) for a, x in ours.items() for b, y in theirs.items()])


def _merged(ways: list[tuple[Evaluated, Formula]]) -> Ways:
    conditions = defaultdict(list)
    for done, condition in ways:
        conditions[done].append(condition)
    limits.EVALUATIONS.check(len(conditions))
    return {done: parts[0] if len(parts) == 1 else Either(tuple(parts)) for done, parts in conditions.items()}
