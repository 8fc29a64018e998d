"""Writes the rule for an array. A node knows the position within the tuple, and how many items each `contains` has."""

from collections.abc import Iterable, Iterator
from itertools import product

from compiler_service import limits
from compiler_service.automata.graph import explore
from compiler_service.errors import GrammarError
from compiler_service.frontends.json_schema.notation import Notation, Path
from compiler_service.frontends.json_schema.shapes import (
    AllOf,
    Array,
    Constant,
    Leaf,
    Not,
    Number,
    Object,
    Size,
    String,
    both,
)
from compiler_service.frontends.json_schema.solver import Shapes
from compiler_service.frontends.json_schema.values import SchemaLowering
from compiler_service.rules.mutable_rule import START, MutableRule, matches_empty_text
from guiderail_shared.grammar.bounds import UNBOUNDED
from guiderail_shared.grammar.rules import Edge, Lexeme, RuleCall
from guiderail_shared.parser.distinct import has_texts

Tally = tuple[int, tuple[int, ...]]  # Items so far, as far as that matters, and the count for each `contains`.

_FEW_VALUES = "uniqueItems cannot be enforced where required items have so few possible values"
_REQUIRED_CONTAINERS = (  # Their values are not counted, however many they are.
    "uniqueItems cannot be enforced for several required objects or arrays beside 'prefixItems' or 'contains';"
    " use only 'items' and 'minItems'"
)


def is_set(values: SchemaLowering, shape: Array) -> bool:
    """Tell whether an array may hold objects or arrays, and none twice."""
    items = (*shape.prefix, shape.rest) if shape.unique and shape.count.most > 1 else ()
    return any(_has_containers(values.solver.solve(formulas).shapes) for formulas in items)


def _has_containers(shapes: Shapes) -> bool:
    kinds = (shape.value if isinstance(shape, Constant) else shape for shape in shapes)
    return any(isinstance(kind, dict | list | Object | Array) for kind in kinds)


def write_array(values: SchemaLowering, shape: Array, notation: Notation, rule: MutableRule) -> None:
    """Write the rule for an array of this shape. Each item ticks, so the rule's bounds are the array's."""
    if shape.repeats:
        values.warn("arrays that are valid only because an item repeats are never generated")
        return
    unique = _UniqueItemWriter(values, notation) if shape.unique and shape.count.most > 1 else None
    if shape.count.most == UNBOUNDED and not values.solver.is_empty(shape.rest):
        values.advise("the array can grow without limit: set maxItems, well above any right answer")
    rule.least, rule.most = shape.count
    tallies, rows = explore((0, (0,) * len(shape.contains)), lambda tally: _items(shape, tally), limits.ARRAY_STATES)
    if unique:
        unique.check(shape, ((tally[0], item) for tally, row in zip(tallies, rows, strict=True) for item, _ in row))
    end, befores = rule.node(final=True), [rule.node() for _ in tallies]
    afters = [rule.node() for _ in tallies]
    opened = rule.edge(START, notation.open_array)
    rule.edge(opened, None, befores[0])
    for number, ((_, counts), row) in enumerate(zip(tallies, rows, strict=True)):
        if all(one.times.holds(count) for one, count in zip(shape.contains, counts, strict=True)):
            rule.edge(afters[number], notation.close_array, end)
            if not number:
                rule.edge(opened, notation.close_empty_array, end)
        rule.edge(afters[number], notation.comma, befores[number])
        if unique:
            unique.write(rule, befores[number], [(formulas, afters[target]) for formulas, target in row])
        for formulas, target in () if unique else row:
            rule.edge(befores[number], values.call(formulas, notation.inner), afters[target], ticks=True)
    if rule.is_set:
        limits.SET_ITEMS.check(rule.least)


def _items(shape: Array, tally: Tally) -> Iterator[tuple[AllOf, Tally]]:
    """Yield the formulas that the next item may fit, each with the tally that follows."""
    position, counts = tally
    options: list[list[tuple[AllOf, int]]] = []
    for (value, size, start), count in zip(shape.contains, counts, strict=True):
        is_capped = size.most < UNBOUNDED
        if position < start or (count >= size.least and not is_capped):
            options.append([((), count)])
        else:
            # With no upper limit, an item that fits need not be counted, unless that would use it up.
            passing: AllOf = (Not(value),) if is_capped or shape.unique else ()
            options.append([(passing, count), *[(value, count + 1)] * (count < size.most)])
    last = _last_position(shape)
    for number, chosen in enumerate(product(*options)):
        limits.ARRAY_STATES.check(number)
        formulas = both(shape.item(position), tuple(formula for part, _ in chosen for formula in part))
        yield formulas, (min(position + 1, last), tuple(count for _, count in chosen))


def _last_position(shape: Array) -> int:
    """Return the position from which all later ones are alike."""
    return max((len(shape.prefix), *(one.start for one in shape.contains)))


class _UniqueItemWriter:
    """Writes the items of an array with `uniqueItems`.

    Scalars are told apart by their text. Objects and arrays make the rule a set, which the matcher watches.
    """

    def __init__(self, values: SchemaLowering, notation: Notation) -> None:
        self._values, self._notation = values, notation

    def write(self, rule: MutableRule, before: int, items: list[tuple[AllOf, int]]) -> None:
        """Write the items that may follow the node `before`. Each comes with the node that it leads to."""
        opened = None
        for formulas, after in items:
            for symbol, quote in self._choices(formulas):
                rule.is_set |= isinstance(symbol, RuleCall)
                if not (quote and isinstance(symbol, Lexeme)):
                    rule.edge(before, symbol, after, ticks=True)
                    continue
                opened = opened or rule.path(before, *quote)
                rule.path(filled := rule.node(), *quote, to=after)
                rule.edges[opened].append(Edge(symbol, filled, ticks=True))
                if matches_empty_text(symbol):  # The parser remembers no empty text, so a mark stands for it.
                    rule.edge(opened, None, filled, ticks=True, mark=1)

    def check(self, shape: Array, kinds: Iterable[tuple[int, AllOf]]) -> None:
        """Refuse where an early item could use up what a later one needs. `kinds` are the items at each position."""
        last, contained = _last_position(shape), sum(one.times.least for one in shape.contains)
        needed = max(shape.count.least, contained and last + contained)
        if not last and [one.times for one in shape.contains] == [Size(1)]:
            kinds = [(0, shape.rest)]  # The one item that is needed is counted as soon as it comes.
        for position, formulas in kinds if last or shape.contains else ():
            plenty = position + 1 if position < last else needed  # More than can have been used by then.
            if position < needed and plenty > 1:
                symbols = [symbol for symbol, _ in self._choices(formulas)]
                lexemes = tuple(symbol for symbol in symbols if isinstance(symbol, Lexeme))
                has_containers = len(lexemes) < len(symbols)
                if (has_containers or has_texts(lexemes, 1)) and not has_texts(lexemes, plenty):
                    raise GrammarError(_REQUIRED_CONTAINERS if has_containers else _FEW_VALUES)

    def _choices(self, formulas: AllOf) -> Iterator[tuple[Lexeme | RuleCall, Path]]:
        """Yield the alternative symbols that read one item, each with any quote that stands on both sides of it."""
        values, notation = self._values, self._notation
        shapes = values.shapes(formulas)
        if scalars := [value for value in values.constants(shapes, notation) if not isinstance(value, dict | list)]:
            yield from notation.distinct_constants(scalars)
        for scalar in (shape for shape in shapes if isinstance(shape, Number | String)):
            values.check_digits(scalar, one_spelling=True)
            yield from notation.distinct_scalars(scalar)
        if _has_containers(shapes):
            yield values.call((*formulas, _CONTAINER), notation.inner), ()


_CONTAINER = Leaf((Object(), Array()))
