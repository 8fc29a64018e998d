import json

import pytest

from compiler_service import GrammarError
from compiler_service.frontends.sources import read_source
from guiderail_shared.grammar.source import Source

SCHEMA = {
    "properties": {"why": {"enum": ["no", "café", "2024-02-29", 0.1]}, "200": {"maximum": 1e3}},
    "required": ["why"],
}
YAML = """---
# In YAML 1.1, `no` would be false and the date would not be a string.
properties:
  why:
    enum: [no, café, 2024-02-29, 0.1]
  200: {maximum: 1e3}
required:
  - why
"""
TEXTS = [
    ("JSON", json.dumps(SCHEMA, indent=2, ensure_ascii=False), Source.of_schema(SCHEMA)),
    ("JSON", YAML, Source.of_schema(SCHEMA)),
    ("LARK", 'start: a\na: "é"\n', Source(kind="lark", text='start: a\na: "é"\n')),
    ("GBNF", 'root ::= a\na ::= "é" \n\n', Source(kind="gbnf", text='root ::= a\na ::= "é"\n')),
    ("REGEX", "é+ \n", Source(kind="regex", text="é+ ")),
]
LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}x]\n" for n in range(1, 12))


@pytest.mark.parametrize(("schema_type", "text", "source"), TEXTS)
def test_every_encoding_and_line_end_gives_the_same_source(schema_type, text, source):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        for line_end in ("\n", "\r\n", "\r"):
            assert read_source(text.replace("\n", line_end).encode(encoding), schema_type) == source


@pytest.mark.parametrize(
    ("yaml", "schema"),
    [
        ("properties: {1.10: {}, 010: {}, True: {}}", {"properties": {"1.10": {}, "010": {}, "True": {}}}),
        ("enum: [2024_01, 0b11, 1_0.5, 0x1F, +.5, -3]", {"enum": ["2024_01", "0b11", "1_0.5", 31, 0.5, -3]}),
        ("x: &x {b: 1, c: 1}\ny: {a: 0, <<: *x, c: 2}", {"x": {"b": 1, "c": 1}, "y": {"a": 0, "b": 1, "c": 2}}),
    ],
)
def test_yaml_keeps_the_spelling_and_order_of_names(yaml, schema):
    assert read_source(yaml.encode(), "JSON") == Source.of_schema(schema)


@pytest.mark.parametrize(
    ("data", "cause", "line"),
    [
        ('{\n"const": "café"}'.encode("cp1252"), "save it as UTF-8", 2),
        (b'{"type": "null",\n}', "last comma", None),
        (b'{\n// none\n"type": "null"}', "no comments", 2),
        (b'{"type": "null", "type": "string"}', '"type" twice', None),
        (b"type: null\ntype: string", "duplicate key", 2),
        (b"type: object\n\tproperties: {}", "YAML", 2),
        (b"type: object\n---\ntype: array", "single document", 2),
        (b"maximum: .inf", "JSON can hold", None),
        (b"maximum: 0.12345678901234567891", "more precise", None),
        (b"maximum: +0.12345678901234567891", "more precise", None),
        (b"not: {<<: 1}", "only a mapping", 1),
        (b"? [a]\n: 1", "JSON can hold", None),
        (b"not: &a {not: *a}", "JSON can hold", None),
        (b"const: !!python/name:os.sep ''", "constructor", 1),
        (b"const: !!binary AA==", "JSON can hold", None),
        (b'{"name": "t", "schema": {"type": "null"}}', "wraps a schema", None),
        (b"just words", "an object or a boolean", None),
        (b" \r\n", "empty", None),
        (b"[" * 100_000, "nesting", None),
        (LAUGHS.encode(), "aliases written out", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_names_the_cause(data, cause, line):
    with pytest.raises(GrammarError, match=cause) as caught:
        read_source(data, "JSON")
    assert line in (None, caught.value.line)
