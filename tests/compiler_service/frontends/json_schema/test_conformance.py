"""The programs that judge the compiler fail when they should."""

import io
import json
import tarfile
from random import Random

import pytest

from benchmarks import conformance, walks
from benchmarks.judge import Judge
from compiler_service import compile_grammar


def run_suite(folder, tests, **flags):
    contents = json.dumps([{"description": "", "schema": {"type": "integer"}, "tests": tests}]).encode()
    member = tarfile.TarInfo("suite/tests/draft2020-12/type.json")
    member.size = len(contents)
    with tarfile.open(folder / "suite.tar.xz", "w:xz") as archive:
        archive.addfile(member, io.BytesIO(contents))
    conformance.main(folder / "suite.tar.xz", **flags)


def instance(data, *, valid):
    return {"description": "", "data": data, "valid": valid}


def test_the_baseline_only_rises_and_an_allowed_invalid_instance_fails(tmp_path, monkeypatch):
    baseline = tmp_path / "baseline.json"
    baseline.write_text("{}")
    monkeypatch.setattr(conformance, "BASELINE", baseline)
    run_suite(tmp_path, [instance(1, valid=True), instance("a", valid=False)], update=True)
    with pytest.raises(SystemExit, match="0 valid allowed, down from 1"):
        run_suite(tmp_path, [instance(1.0, valid=True)], update=True)
    with pytest.raises(SystemExit, match="1 invalid allowed"):
        run_suite(tmp_path, [instance(1, valid=True), instance(2, valid=False)])
    assert json.loads(baseline.read_text()) == {"type.json": 1}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"multipleOf": 0.01}, "0.07", "0.071"),
        ({"maximum": 1}, "1.0", "1.00000000000000000001"),
        ({}, '{"a": 1, "b": 1}', r'{"a": 1, "\u0061": 1}'),
        ({"format": "date-time"}, '"2024-02-29T00:00:00Z"', '"2023-02-29T00:00:00Z"'),
    ],
)
def test_the_judge_is_exact(schema, good, bad):
    assert Judge(schema).fault(good) is None
    assert Judge(schema).fault(bad)


def test_walks_notice_a_grammar_that_is_wider_than_its_schema(monkeypatch):
    monkeypatch.setattr(walks, "compile_grammar", lambda _: compile_grammar({"type": "boolean"}))
    assert {outcome for outcome, _ in walks.outcomes({"const": True}, {}, Random(0), 20)} == {"valid", "invalid"}
