"""The grammars in `examples/grammars`, judged by Lark and by the language that each is a part of."""

import ast
import sqlite3
from contextlib import closing
from functools import cache
from random import Random

import pytest

from compiler_service import compile_grammar
from tests.compiler_service.frontends.random_sources import lark_judge
from tests.support.matching import BYTES, accepts, walk
from tests.support.paths import EXAMPLES

FOLDER = EXAMPLES / "grammars"
SAMPLES = {
    "arithmetic": (["1", "-(1.5 + x) * max(2, y) ** 2", "2**-x/3"], ["", "1 +", "01", "1 2", "max()", "(1", "x y"]),
    "routing": (
        ['when priority is high and product contains "lamp" then assign to @safety, close\notherwise tag "new"\n'],
        ["otherwise close\n", "when priority is urgent then close\n", "when older than 0 days then close\n"],
    ),
    "select": (
        [
            "SELECT * FROM tickets",
            "SELECT product, COUNT(*) FROM tickets WHERE hours >= 2 AND NOT (product LIKE 'lamp%' OR id IN (1, -2))"
            " GROUP BY product ORDER BY product DESC LIMIT 10;",
        ],
        ["SELECT owner FROM tickets", "SELECTid FROM tickets", "SELECT * FROM tickets; DROP TABLE tickets"],
    ),
}


def source_of(name):
    return (FOLDER / f"{name}.lark").read_text()


@cache
def generated(name):
    snapshot, random = compile_grammar(source_of(name), "lark"), Random(0)
    texts = list(filter(None, (walk(snapshot, BYTES, random, limit=300) for _ in range(24))))
    assert len(texts) > 5
    return texts


@pytest.mark.parametrize("name", [path.stem for path in sorted(FOLDER.glob("*.lark"))])
def test_an_example_agrees_with_lark(name):
    snapshot, parses, (good, bad) = compile_grammar(source_of(name), "lark"), lark_judge(source_of(name)), SAMPLES[name]
    assert [text for text in good + bad if accepts(snapshot, text)] == list(filter(parses, good + bad)) == good
    assert [text for text in generated(name) if not parses(text)] == []
    assert snapshot.report.warnings == snapshot.report.wide == ()


def test_sqlite_runs_every_generated_select():
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE tickets (id, product, priority, opened, hours)")
        assert all(database.execute(text).description for text in generated("select"))


def test_python_reads_all_generated_arithmetic_as_an_expression():
    assert all(isinstance(ast.parse(text.strip(), mode="eval"), ast.Expression) for text in generated("arithmetic"))
