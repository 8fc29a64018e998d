"""Generated schemas of every draft, under every option, judged by `jsonschema`."""

import json
from itertools import cycle, islice, permutations, product
from random import Random

import pytest

from benchmarks import walks
from benchmarks.judge import Judge
from compiler_service import GrammarError, compile_grammar
from tests.support.matching import accepts, one_by_one, walk
from tests.support.schemas import KEYWORDS, random_document, random_value
from tests.support.seeds import seeds

THEMES = [None, *KEYWORDS]
SPELLINGS = {"flexible": {"indent": 1}, "spaced": {}, "compact": {"separators": (",", ":")}}
ONE_CONTAINER = "uniqueItems is kept by generating at most one"


def compiled(schema, options):
    """The snapshot, or None; and the reasons given for leaving valid values out."""
    try:
        snapshot = compile_grammar(schema, **options)
    except GrammarError as error:
        assert error.pointer is not None
        return None, [] if "unsatisfiable" in error.reason else [error.reason]
    return snapshot, [warning for warning in snapshot.warnings if "is ignored" not in warning]


def key_orders(value):
    if isinstance(value, list):
        return [list(items) for items in product(*map(key_orders, value))]
    if isinstance(value, dict):
        members = (dict(zip(value, inner, strict=True)) for inner in product(*map(key_orders, value.values())))
        return [dict(order) for one in members for order in permutations(one.items())]
    return [value]


def has_two_containers_in_an_array(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    has_two = isinstance(value, list) and any(sum(type(item) is kind for item in value) > 1 for kind in (dict, list))
    return has_two or any(map(has_two_containers_in_an_array, inner))


@pytest.mark.parametrize("theme", THEMES)
@pytest.mark.parametrize("seed", seeds(2))
def test_no_invalid_value_is_accepted_and_every_valid_one_is_unless_the_compile_warned(seed, theme):
    random, valid = Random(f"values {seed} {theme}"), 0
    for options in islice((one for one in walks.OPTIONS * 5 if one["extra_keys"] == "allow"), 30):
        schema = random_document(random, theme)
        (snapshot, excuses), judge = compiled(schema, options), Judge(schema)
        for value in (random_value(random, of=theme) for _ in range(30)):
            orders = [value] if options["key_order"] == "any" else key_orders(value)
            texts = [json.dumps(one, ensure_ascii=False, **SPELLINGS[options["whitespace"]]) for one in orders]
            fault = judge.fault(texts[0])
            if fault:
                assert not (snapshot and any(accepts(snapshot, text) for text in texts[:6])), (schema, texts[0], fault)
            elif not any(ONE_CONTAINER not in one or has_two_containers_in_an_array(value) for one in excuses):
                assert snapshot and any(accepts(snapshot, text) for text in texts), (schema, options, texts[0])
                valid += 1
    assert valid > 30


@pytest.mark.parametrize("theme", THEMES)
@pytest.mark.parametrize("seed", seeds(2))
def test_walks_reach_no_dead_end_and_end_in_valid_values(seed, theme):
    random, finished = Random(f"walks {seed} {theme}"), 0
    for options in islice(cycle(walks.OPTIONS), 36):
        schema = random_document(random, theme)
        snapshot, judge = compiled(schema, options)[0], Judge(schema)
        for _ in range(5 if snapshot else 0):
            try:
                text = walks.walk(snapshot, random, steps=300)
            except walks.DeadEndError as error:
                pytest.fail(f"{error}: {schema} {options}")
            assert text is None or judge.fault(text) is None, (schema, options, text)
            finished += text is not None
    assert finished > 30


@pytest.mark.parametrize("theme", ["object", "array"])
@pytest.mark.parametrize("seed", seeds(1))
def test_masks_are_the_tokens_that_can_be_accepted(seed, theme, awkward):
    random = Random(f"masks {seed} {theme}")
    for options in random.sample(walks.OPTIONS, 8):
        schema = random_document(random, theme) | {"uniqueItems": True}

        def check(matcher, text, tokens, case=(schema, options)):
            assert tokens == one_by_one(matcher, awkward), (*case, text)

        if snapshot := compiled(schema, options)[0]:
            text = walk(snapshot, awkward, random, check, limit=20)
            assert text is None or Judge(schema).fault(text) is None, (schema, text)
