"""A `multipleOf` with too many remainders for an automaton is enforced by arithmetic."""

from fractions import Fraction
from random import Random

import pytest

from compiler_service import GrammarError, compile_grammar, limits
from compiler_service.frontends.json_schema.numbers import numbers
from compiler_service.rules.speller import Speller
from shared import Snapshot
from tests.support.matching import BYTES, accepts, assert_language, vocabulary_of, walk
from tests.support.seeds import seeds


@pytest.mark.parametrize(
    ("keywords", "values"),
    [
        ({"multipleOf": 65536, "minimum": 65536, "maximum": 1048576}, range(65536, 1048577, 65536)),
        ({"multipleOf": 9973, "exclusiveMinimum": -29919, "maximum": -1}, [-19946, -9973]),
        ({"multipleOf": 1001.5, "minimum": 0, "exclusiveMaximum": 10015}, range(0, 10000, 2003)),
        (
            {"allOf": [{"multipleOf": 1024}, {"multipleOf": 3}], "minimum": -4000, "maximum": 7000},
            [-3072, "-0", 0, 3072, 6144],
        ),
        ({"not": {"multipleOf": 65536}, "minimum": 65533, "maximum": 65538}, [65533, 65534, 65535, 65537, 65538]),
        (
            {"oneOf": [{"multipleOf": 65536}, {"multipleOf": 98304}], "minimum": 0, "maximum": 300000},
            [65536, 98304, 131072, 262144, 294912],
        ),
    ],
)
def test_masks_are_exact_between_bounds(keywords, values):
    texts = [f"[{value}]" for value in values]
    schema = {"type": "array", "items": {"type": "integer", **keywords}, "minItems": 1, "maxItems": 1}
    snapshot = Snapshot.from_bytes(compile_grammar(schema, whitespace="compact").to_bytes())
    assert_language(snapshot, texts, vocabulary_of(texts, "0123456789.-e"))


@pytest.mark.parametrize("divisor", [2**30, 1000003, 86400000, 0.123456789, 0.0625, 10**25 + 7])
@pytest.mark.parametrize("bounds", [{}, {"minimum": -0.3}, {"exclusiveMinimum": 1e30}], ids=range(3))
def test_every_prefix_of_a_walk_closes_as_a_multiple(divisor, bounds):
    snapshot = compile_grammar({"type": "number", "multipleOf": divisor, **bounds})
    speller, floor = Speller(snapshot), Fraction(str(min(bounds.values(), default=-1e99)))

    def check(matcher, text, tokens):
        number = Fraction((text + bytes(speller.closing(speller.after(speller.start, text)))).decode())
        assert number % Fraction(str(divisor)) == 0 and number >= floor, text

    assert all(walk(snapshot, BYTES, Random(seed), check) for seed in range(3))


def test_a_fraction_may_end_in_zeros():
    snapshot = compile_grammar({"multipleOf": 0.0625})
    texts = ["0.0625", "-3.12500", "7", "7.0", "0.063", "0.06251", "00.5", "7."]
    assert [text for text in texts if accepts(snapshot, text)] == texts[:4]


def test_bounds_that_hold_no_multiple_are_unsatisfiable():
    with pytest.raises(GrammarError, match="unsatisfiable"):
        compile_grammar({"type": "integer", "multipleOf": 65536, "minimum": 1, "maximum": 65535})


@pytest.mark.parametrize("seed", seeds(1))
def test_arithmetic_agrees_with_the_automaton(seed, monkeypatch):
    random = Random(seed)
    texts = [
        sign + whole + part for sign in ("", "-") for whole in map(str, range(26)) for part in ("", ".0", ".5", ".25")
    ]
    for _ in range(10):
        divisor, excluded = random.sample([0.25, 0.5, 1.5, 2, 3, 10], 2)
        keywords = {"multipleOf": divisor, "not": {"multipleOf": excluded}, "minimum": -20.5, "exclusiveMaximum": 24}
        schema = {"type": random.choice(["integer", "number"]), **dict(random.sample([*keywords.items()], 3))}
        languages = []
        for remainders in (0, 10_000):
            monkeypatch.setattr(limits, "REMAINDERS", remainders)
            numbers.cache_clear()
            snapshot = compile_grammar({"anyOf": [schema, {"type": "null"}]})
            languages.append([text for text in texts if accepts(snapshot, text)])
            assert all(walk(snapshot, BYTES, random) for _ in range(3))
        assert languages[0] == languages[1], schema


def test_unique_multiples_between_bounds_are_each_written_once():
    items = {"type": "number", "multipleOf": 6553.6, "minimum": -7000, "maximum": 32768}
    snapshot = compile_grammar({"type": "array", "uniqueItems": True, "items": items})
    texts = ["[-6553.6, 0, 32768]", "[6553.6, 13107.2]", "[0, 6553.6, 0]", "[32768, 32768.0]", "[6553]", "[39321.6]"]
    assert [text for text in texts if accepts(snapshot, text)] == texts[:2]
