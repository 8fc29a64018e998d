"""Small sources that ask for endless work are refused by the name of a limit, and large honest ones compile."""

from functools import reduce

import pytest

from compiler_service import GrammarError, compile_grammar, limits
from tests.support.matching import accepts

pytestmark = pytest.mark.timeout(60)  # Unchecked, most of these would run for years.


def nested(depth, wrap, core):
    return reduce(wrap, range(depth), core)


def doubling(keyword, depth):
    definitions = {f"{n}": {keyword: [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(depth)}
    return {"$defs": definitions | {f"{depth}": {"type": "string"}}, "$ref": "#/$defs/0"}


def lines(template, count):
    return "".join(template.format(n=n, next=n + 1) + "\n" for n in range(count))


RUNAWAYS = {
    "nested oneOf": (
        "json_schema",
        nested(25, lambda inner, n: {"oneOf": [inner, {"required": [f"k{n}"]}]}, {}),
        limits.ONE_OF_DEPTH,
    ),
    "oneOf through references": ("json_schema", doubling("oneOf", 25), limits.ONE_OF_DEPTH),
    "wide oneOf": ("json_schema", {"oneOf": [{"minimum": n} for n in range(2_000)]}, limits.MERGES),
    "nested anyOf": ("json_schema", nested(80, lambda inner, _: {"anyOf": [inner]}, {}), limits.COMBINATOR_DEPTH),
    "nested items": ("json_schema", nested(300, lambda inner, _: {"items": inner}, {}), limits.JSON_DEPTH),
    "long schema": ("json_schema", {"title": "a" * limits.SOURCE.most}, limits.SOURCE),
    "least length": ("json_schema", {"minLength": 10**12}, limits.LOWER_BOUND),
    "long bound": ("json_schema", {"minimum": 10**500}, limits.NUMBER_DIGITS),
    "fine divisor": ("json_schema", {"uniqueItems": True, "items": {"multipleOf": 0.123456789}}, limits.DFA_STATES),
    "counted items": ("json_schema", {"contains": {"const": 1}, "maxContains": 10**6}, limits.ARRAY_STATES),
    "many properties of characters": ("json_schema", {"pattern": r"\p{L}" * 5_000}, limits.AUTOMATA_WORK),
    "long regex": ("regex", "a" * (limits.TEXT_SOURCE.most + 1), limits.TEXT_SOURCE),
    "exponential regex": ("regex", "[xy]*x[xy]{28}", limits.DFA_STATES),
    "nested counts": ("regex", "(?=((a{999}b?){999}){999})a+", limits.NFA_STATES),
    "brackets": ("lark", "start: " + "(" * 5_000 + '"a"' + ")" * 5_000, limits.GRAMMAR_DEPTH),
    "options": ("lark", "start:" + ' "a"?' * 40, limits.EXPANSIONS),
    "long options": ("lark", "start:" + ' "a"?' * 13 + ' "b"' * 3_000, limits.EXPANSIONS),
    "options in loops": ("lark", "start:" + ' (("a" | "b")~14)+' * 100, limits.EXPANSIONS),
    "options in a range": ("lark", 'start: (("a" | "b")~12)~64', limits.EXPANSIONS),
    "doubling terminals": ("lark", 'start: T0\nT60: "a"\n' + lines("T{n}: T{next} T{next}", 60), limits.EXPANSIONS),
    "endless template": ("lark", 'start: t{"a"}\nt{x}: x | t{t{x}}', limits.EXPANSIONS),
    "doubling templates": (
        "lark",
        'start: t0{"a"}\nt40{x}: x\npair{x, y}: x y\n' + lines("t{n}{{x}}: t{next}{{pair{{x, x}}}}", 40),
        limits.EXPANSIONS,
    ),
    "guidance groups": ("guidance", "start: " + '("a" ' * 5_000 + ")" * 5_000, limits.GRAMMAR_DEPTH),
    "guidance terminals": ("guidance", 'start: T0\nT60: "a"\n' + lines("T{n}: T{next} T{next}", 60), limits.NFA_STATES),
    "groups": ("gbnf", "root ::= " + '("a" ' * 5_000 + ")" * 5_000, limits.GRAMMAR_DEPTH),
    "empty repetitions": ("gbnf", 'root ::= x{1,100000}\nx ::= "a" x | ""', limits.EMPTY_REPEATS),
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_is_refused_by_the_name_of_its_limit(name):
    kind, source, limit = RUNAWAYS[name]
    with pytest.raises(GrammarError) as caught:
        compile_grammar(source, kind)
    assert caught.value.reason == f"the grammar is past the limit of {limit.most:,} {limit.of}"


def test_the_patterns_of_a_schema_share_one_budget(monkeypatch):
    monkeypatch.setattr(limits, "AUTOMATA_WORK", limits.AUTOMATA_WORK._replace(most=200_000))
    patterns = [{"pattern": f"^[pq]*p[pq]{{6}}{n}$"} for n in range(200)]
    assert accepts(compile_grammar(patterns[0]), '"pqqqqqq0"')
    with pytest.raises(GrammarError, match="steps to build the automata") as caught:
        compile_grammar({"prefixItems": patterns})
    assert caught.value.pointer.startswith("/prefixItems/")


def test_a_product_of_unions_is_cut_short_with_a_warning():
    snapshot = compile_grammar({"allOf": [{"anyOf": [{"required": [f"{c}{n}"]} for c in "ab"]} for n in range(30)]})
    assert "some valid values are never generated" in snapshot.warnings[0]
    assert accepts(snapshot, "{" + ", ".join(f'"a{n}": 0' for n in range(30)) + "}")
    assert not accepts(snapshot, '{"a0": 0}')


def test_a_recursive_one_of_whose_objects_differ_in_an_optional_key_is_exact():
    names = [f"op{n}" for n in range(14)]
    values = [{"$ref": "#"}, {"type": "array", "items": {"$ref": "#"}}]
    branches = [{"properties": {name: values[n % 2]}, "additionalProperties": False} for n, name in enumerate(names)]
    snapshot = compile_grammar({"oneOf": branches})
    assert not snapshot.warnings
    assert accepts(snapshot, '{"op2": {"op13": [{"op1": []}]}}')
    assert not accepts(snapshot, '{"op2": {}}')


def test_a_schema_of_many_overlapping_unions_is_narrowed_and_not_refused(monkeypatch):
    monkeypatch.setattr(limits, "MERGES", limits.MERGES._replace(most=250_000))

    def union(u):
        common = {f"k{n}": {"type": "string", "maxLength": n + u + 1} for n in range(12)}
        own = [{f"b{b}{n}": {"type": "integer"} for n in range(6)} for b in range(9)]
        return {"oneOf": [{"type": "object", "properties": common | keys} for keys in own]}

    snapshot = compile_grammar({"properties": {f"u{u}": union(u) for u in range(4)}})
    assert "some valid values are never generated" in snapshot.warnings[0]
    fails_the_others = ", ".join(f'"b{b}0": null' for b in range(1, 9))
    assert accepts(snapshot, f'{{"u3": {{{fails_the_others}}}}}')
    assert not accepts(snapshot, '{"u3": {}}')


def test_a_long_one_of_constants_is_exact():
    branches = [{"const": f"c{n}", "title": f"{n}"} for n in range(2_000)] + [{"enum": ["c7", 7]}, {"pattern": "c9$"}]
    snapshot = compile_grammar({"oneOf": branches})
    texts = ['"c0"', '"c1999"', '"xc9"', '"c7"', '"c9"', "7", '"c2000"']
    assert [text for text in texts if accepts(snapshot, text)] == texts[:3]


def test_a_large_limit_on_the_length_of_keys_is_lowered():
    snapshot = compile_grammar({"propertyNames": {"maxLength": 65_535}, "properties": {"d" * 600: {}}})
    keys = ["d" * 600, "k" * limits.KEY_LENGTH, "k" * (limits.KEY_LENGTH + 1)]
    assert [key for key in keys if accepts(snapshot, f'{{"{key}": 1}}')] == keys[:2]


@pytest.mark.parametrize(
    ("kind", "source"), [("lark", 'start: "ab"~300..1000000000'), ("gbnf", 'root ::= "ab"{300,99999999}')]
)
def test_a_large_repetition_is_not_written_out(kind, source):
    snapshot = compile_grammar(source, kind)
    assert (accepts(snapshot, "ab" * 299), accepts(snapshot, "ab" * 300)) == (False, True)
