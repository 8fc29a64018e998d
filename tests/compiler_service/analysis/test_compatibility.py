"""Verdicts on whether one grammar includes another, judged by `jsonschema` and `re`."""

import json
import re
from collections import Counter
from functools import reduce
from random import Random

import pytest

from compiler_service import GrammarError, compile_grammar
from compiler_service.analysis.compatibility import Verdict, compare
from compiler_service.compile.jobs import CompileJob
from guiderail_shared.grammar.source import CompileOptions, Source
from tests.support.schemas import KEYWORDS, is_valid, random_document, random_value


def verdict(inner, outer):
    sources = (
        Source(kind="regex", text=one) if isinstance(one, str) else Source.of_schema(one) for one in (inner, outer)
    )
    return compare(*(CompileJob(source, CompileOptions()) for source in sources))


def record(*, is_open=False, required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": is_open}


def nested(innermost):
    fields = {f"field{n}": {"type": "string", "format": "email"} for n in range(20)}
    return reduce(lambda inner, _: record(inner=inner, required=["inner"], **fields), range(12), innermost)


def tree(most):
    return record(value={"type": "integer", "maximum": most}, children={"type": "array", "items": {"$ref": "#"}})


TEXT = {"type": "string"}
NARROW_AND_WIDE = {
    "bounds": ({"type": "integer", "exclusiveMinimum": 0}, {"type": "number", "minimum": 1}),
    "enum": ({"type": "integer", "minimum": 1, "maximum": 2}, {"enum": [1, 2, 3]}),
    "pattern": ({**TEXT, "pattern": "^a[bc]{2}$"}, {**TEXT, "maxLength": 5}),
    "required dropped": (record(a=TEXT, required=["a"]), record(a=TEXT)),
    "added to a closed object": (record(a=TEXT), record(a=TEXT, b=TEXT)),
    "removed from an open object": (record(is_open=True, a=TEXT, b=TEXT), record(is_open=True, a=TEXT)),
    "contains": ({"contains": TEXT, "maxContains": 2}, {"contains": TEXT}),
    "deep": (nested({"maxLength": 3}), nested({"maxLength": 4})),
    "recursive": (tree(5), tree(6)),
}


@pytest.mark.parametrize("name", NARROW_AND_WIDE)
def test_widening_is_proved_and_narrowing_has_a_small_witness(name):
    narrow, wide = NARROW_AND_WIDE[name]
    assert verdict(narrow, wide) == Verdict(True)
    witness = verdict(wide, narrow).witness
    assert is_valid(wide, witness) and not is_valid(narrow, witness) and len(witness) < 200


def test_key_order_and_annotations_bear_on_no_document():
    assert verdict(record(a=TEXT, b=TEXT), record(b=TEXT, a=TEXT | {"title": "A"})) == Verdict(True)


def test_regexes_are_decided_and_other_kinds_are_tried_on_samples():
    assert verdict("a(ba)*", "(ab)*a") == Verdict(True)
    assert verdict("a*", "a+") == Verdict(True, "")
    witness = verdict({"type": "integer"}, "[0-9]+").witness
    assert is_valid({"type": "integer"}, witness) and not re.fullmatch("[0-9]+", witness)
    assert verdict("[1-9]", {"type": "integer"}) == Verdict(False)


def test_no_verdict_on_random_schemas_is_wrong_and_few_are_undecided():
    random, outcomes = Random(0), Counter()
    while outcomes.total() < 50:
        of = random.choice([None, *KEYWORDS])
        first = random_document(random, of)
        dropped = random.choice(list(first)[1:])
        inner, outer = random.sample([first, {name: value for name, value in first.items() if name != dropped}], 2)
        try:
            compile_grammar(inner), compile_grammar(outer)
        except GrammarError:
            continue
        is_decided, witness = verdict(inner, outer)
        outcomes[is_decided, witness is not None] += 1
        if witness is not None:
            assert is_valid(inner, witness) and not is_valid(outer, witness), (inner, outer)
        elif is_decided:
            texts = (json.dumps(random_value(random, of=of)) for _ in range(20))
            assert all(is_valid(outer, text) for text in texts if is_valid(inner, text)), (inner, outer)
    assert outcomes[False, False] < 6 < min(outcomes[True, False], outcomes[True, True])
