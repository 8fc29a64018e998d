"""Writes the rule for an array. A node knows the position within the tuple, and how many items each `contains` has."""

from collections.abc import Iterable, Iterator
from itertools import product

from compiler_service import limits
from compiler_service.automata.graph import explore
from compiler_service.errors import GrammarError
from compiler_service.json_schema.shapes import AllOf, Array, Constant, Leaf, Not, Number, Object, Size, String, both
from compiler_service.json_schema.values import Values
from compiler_service.rules.draft import START, Draft
from shared.bounds import UNBOUNDED
from shared.distinct import has_texts
from shared.grammar import Lexeme, Symbol

Tally = tuple[int, tuple[int, ...]]  # Items so far, as far as that matters, and the count for each `contains`.
Choice = tuple[Symbol, int]  # A way to write an item, and its mark.


def write_array(values: Values, shape: Array, rule: Draft) -> None:
    if shape.repeats:
        values.warn("arrays that are valid only because an item repeats are never generated")
        return
    notation, unique = values.notation, _Unique(values) if shape.unique and shape.count.most > 1 else None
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
        for formulas, target in row:
            for symbol, mark in unique.choices(formulas) if unique else [(values.call(formulas), 0)]:
                rule.edge(befores[number], symbol, afters[target], ticks=True, mark=mark)


def _items(shape: Array, tally: Tally) -> Iterator[tuple[AllOf, Tally]]:
    """What the next item may be, with the tally that follows."""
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
    """From here on, all positions are alike."""
    return max((len(shape.prefix), *(one.start for one in shape.contains)))


class _Unique:
    """Scalars are told apart by their text. Of objects and of arrays, there is one at most, or one of each constant."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self._marks: dict[object, int] = {}
        self._are_fixed: dict[type, bool] = {}

    def check(self, shape: Array, kinds: Iterable[tuple[int, AllOf]]) -> None:
        """Refuse where an early item could use up what a later one needs. `kinds` are the items at each position."""
        last, contained = _last_position(shape), sum(one.times.least for one in shape.contains)
        needed = max(shape.count.least, contained and last + contained)
        if not last and [one.times for one in shape.contains] == [Size(1)]:
            kinds = [(0, shape.rest)]  # The one item that is needed is counted as soon as it comes.
        for position, formulas in kinds if last or shape.contains else ():
            plenty = position + 1 if position < last else needed  # More than can have been used by then.
            if position < needed and plenty > 1:
                symbols = [symbol for symbol, _ in self.choices(formulas)]
                lexemes = tuple(symbol for symbol in symbols if isinstance(symbol, Lexeme))
                is_possible = len(lexemes) < len(symbols) or has_texts(lexemes, 1)
                if is_possible and not has_texts(lexemes, plenty):
                    raise GrammarError(
                        "uniqueItems cannot be enforced where required items have so few possible values"
                    )

    def choices(self, formulas: AllOf) -> Iterator[Choice]:
        values = self._values
        shapes = values.shapes(formulas)
        constants = [shape for shape in shapes if isinstance(shape, Constant)]
        if scalars := [one.value for one in constants if not isinstance(one.value, dict | list)]:
            yield values.notation.distinct_constants(scalars), 0
        for scalar in (shape for shape in shapes if isinstance(shape, Number | String)):
            values.check_digits(scalar, one_spelling=True)
            yield from ((lexeme, 0) for lexeme in values.notation.distinct_scalars(scalar))
        for kind, value_type in ((Object, dict), (Array, list)):
            fixed = [one for one in constants if isinstance(one.value, value_type)]
            if any(isinstance(shape, kind) for shape in shapes):
                values.warn(f"uniqueItems is kept by generating at most one {kind.__name__.lower()} in this array")
                yield values.call((*formulas, _ONLY[kind])), self._mark(kind)
            else:
                yield from ((values.call((Leaf((one,)),)), self._mark(kind, one)) for one in fixed)

    def _mark(self, kind: type, constant: Constant | None = None) -> int:
        # A constant could equal a free value of its kind at another position.
        if self._are_fixed.setdefault(kind, bool(constant)) != bool(constant):
            raise GrammarError("uniqueItems cannot be enforced on a mix of fixed and free objects or arrays")
        return self._marks.setdefault(constant.identity if constant else kind, len(self._marks) + 1)


_ONLY: dict[type, Leaf] = {Object: Leaf((Object(),)), Array: Leaf((Array(),))}
