"""`key_order="auto"`: required keys keep their order, and optional ones come anywhere."""

import json
from itertools import permutations
from random import Random

import pytest

from benchmarks import walks
from compiler_service import compile_grammar
from compiler_service.compile.compiler import compile_source
from guiderail_shared.grammar.source import SERVED, Tail
from tests.support.matching import accepts
from tests.support.schemas import is_valid

ORDERS = ["".join(order) for size in range(6) for order in permutations("abcdx", size)]  # `x` is undeclared.


@pytest.mark.parametrize("counts", [{}, {"minProperties": 4}, {"maxProperties": 3}])
@pytest.mark.parametrize("tail", ["", "d", "cd"])
@pytest.mark.parametrize("required", ["", "ca", "bd"])
def test_the_orders_are_those_with_the_required_keys_in_order_and_the_tail_last(required, tail, counts):
    schema = {
        "type": "object",
        "properties": {name: {"const": 0} for name in "abcd"},
        "required": [*required],
        **counts,
    }
    options = SERVED.model_copy(update={"extra_keys": "allow", "tail": Tail(fields=tuple(tail)) if tail else None})
    snapshot = compile_source(schema, "json_schema", options, {})
    for order in ORDERS:
        text = json.dumps(dict.fromkeys(order, 0))
        fixed, last = ([key for key in order if key in keys] for keys in (required, tail))
        is_in_order = fixed == sorted(fixed) and order.endswith("".join(sorted(last)))
        assert accepts(snapshot, text) == (is_in_order and is_valid(schema, text)), order
    for seed in range(5):
        walks.walk(snapshot, Random(seed), steps=200)  # It raises at a dead end.


def test_an_object_with_very_many_keys_keeps_its_declared_order_and_warns():
    names = [f"k{number}" for number in range(220)]
    schema = {"type": "object", "properties": {name: {} for name in names}, "required": names[::2]}
    (warning,) = compile_grammar(schema, key_order="auto").warnings
    assert "declared order" in warning


def test_the_library_defaults_to_the_declared_order_and_any_escape():
    snapshot = compile_grammar({"properties": {"a": {"format": "date"}, "b": {}}})
    assert accepts(snapshot, r'{"a": "\u0032024-01-01"}') and not accepts(snapshot, '{"b": 0, "a": 0}')
