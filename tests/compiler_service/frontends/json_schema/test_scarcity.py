"""Generated schemas with so few items or keys that a reply can use them up. Every prefix of every text is visited."""

import copy
import json
from itertools import permutations, product
from random import Random

import pytest

from benchmarks.judge import Judge
from compiler_service import GrammarError, compile_grammar
from shared import Matcher
from tests.support.matching import BYTES, allowed
from tests.support.seeds import seeds

ITEMS, KEYS = (1, 2, 3, []), ("a", "b", "c")


def some(random, **makers):
    return {name: make() for name, make in makers.items() if random.random() < 0.4}


def scarce_array(random, depth=1):
    def item():
        return random.choice([{"enum": random.sample(ITEMS, random.randint(1, 3))}, {"minimum": 2}, True])

    def count():
        return random.randrange(4)

    schema = some(
        random,
        prefixItems=lambda: [item() for _ in range(random.randint(1, 3))],
        items=item,
        contains=item,
        minItems=count,
        maxItems=count,
    )
    schema |= some(random, minContains=count, maxContains=count) if random.random() < 0.5 else {}
    if depth:
        domain = random.choice([{"enum": ITEMS}, {"type": "integer", "minimum": 1, "maximum": 3}])
        inner = random.choice([scarce_array(random, 0), {"not": scarce_array(random, 0)}, True])
        schema |= {"type": "array", "uniqueItems": True, "allOf": [{"items": domain}, inner]}
    return schema


def scarce_object(random, depth=1):
    def value():
        return random.choice([{"const": 1}, {"const": 2}, True, False])

    def names():
        return random.sample(KEYS, random.randint(1, 2))

    schema = some(
        random,
        properties=lambda: {name: value() for name in names()},
        patternProperties=lambda: {f"[{''.join(names())}]": value()},
        additionalProperties=value,
        required=names,
        minProperties=lambda: random.randrange(4),
        maxProperties=lambda: random.randint(1, 3),
    )
    if depth:
        domain = {"propertyNames": {"pattern": "^[abc]$"}, "additionalProperties": {"enum": [1, 2]}}
        inner = random.choice([scarce_object(random, 0), {"not": scarce_object(random, 0)}, True])
        schema |= {"type": "object", "allOf": [domain, inner]}
    return schema


def all_texts(snapshot, case):
    pending = [("", Matcher(snapshot, BYTES))]
    for text, matcher in pending:
        tokens = allowed(matcher)
        assert tokens, (f"dead end after {text}", case)
        for token in tokens - BYTES.stop_tokens:
            pending.append((text + chr(token), copy.copy(matcher)))
            pending[-1][1].accept(token)
    return {text for text, matcher in pending if matcher.is_complete}


ARRAYS = [list(items) for size in range(5) for items in permutations(ITEMS, size)]
OBJECTS = [
    dict(zip(keys, values, strict=True))
    for size in range(4)
    for keys, values in product(permutations(KEYS, size), product((1, 2), repeat=size))
]


@pytest.mark.parametrize(("make", "values"), [(scarce_array, ARRAYS), (scarce_object, OBJECTS)], ids=["items", "keys"])
@pytest.mark.parametrize("seed", seeds(2))
def test_no_prefix_uses_up_what_the_rest_needs(seed, make, values):
    random, exact = Random(seed), 0
    for _ in range(50):
        schema, key_order = json.loads(json.dumps(make(random))), random.choice(["declared", "any"])
        judge = Judge(schema)
        valid = {text for value in values if not judge.fault(text := json.dumps(value, separators=(",", ":")))}
        try:
            snapshot = compile_grammar(schema, whitespace="compact", key_order=key_order)
        except GrammarError as error:
            assert not (valid and "unsatisfiable" in error.reason), schema
            continue
        texts = all_texts(snapshot, (schema, key_order))
        assert texts <= valid, schema
        if not snapshot.warnings:
            unordered = [{json.dumps(json.loads(text), sort_keys=True) for text in one} for one in (texts, valid)]
            assert texts == valid if key_order == "any" else unordered[0] == unordered[1], (schema, key_order)
            exact += 1
    assert exact > 3
