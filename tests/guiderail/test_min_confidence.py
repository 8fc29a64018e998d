"""`batch --min-confidence`, against a server whose confidences the test sets."""

import csv
import json
from pathlib import Path

import pytest

from tests.support.commands import as_json, run, written
from tests.support.mock_server import completion

OUTPUT = {"a/b": 1, "a": ["x", "y"]}
REPLIES = {
    "sure": {"confidence": {"/a~1b": 0.8, "/a/0": 0.9, "/a/1": 0.95}},
    "unsure": {"confidence": {"/a~1b": 0.9, "/a/0": 0.9, "/a/1": 0.4}},
    "closed": {"confidence": {"/a~1b": 0}, "closed_early": True, "closed_fields": ["/a~1b"]},
}


@pytest.fixture
def batch(mock):
    mock.answer = lambda text, body: completion(OUTPUT, **REPLIES[text] if body.get("field_confidence") else {})
    schema = written("s.json", '{"properties": {"a/b": {}, "a": {}}}')
    return "batch", written("in.txt", "\n".join(REPLIES)), "--schema", schema


def test_a_row_with_a_value_below_the_threshold_is_doubtful(batch):
    result = run(*batch, "--min-confidence", 0.8)
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(one["status"], one.get("doubtful_fields")) for one in records] == [
        ("ok", None),
        ("doubtful", ["/a/1"]),
        ("closed", ["/a~1b"]),
    ]
    assert records[0]["confidence"] == REPLIES["sure"]["confidence"] and "1 ok, 1 doubtful, 1 closed" in result.stderr


def test_a_csv_gets_the_confidences_as_columns_and_resumes_only_with_its_threshold(batch, mock):
    flags, output = ("-o", "out.csv", "--min-confidence"), Path("out.csv")
    summary, whole = as_json(*batch, *flags, 0.8), output.read_bytes()
    assert summary == {"rows": 3, "ok": 1, "doubtful": 1, "overruled": 0, "closed": 1, "error": 0}
    names = "confidence.a/b", "confidence.a", "confidence", "doubtful_fields"
    assert [[row[name] for name in names] for row in csv.DictReader(whole.decode("utf-8-sig").splitlines())] == [
        ["0.8", "0.9", "0.8", ""],
        ["0.9", "0.4", "0.4", "/a/1"],
        ["0", "", "0", "/a~1b"],
    ]
    output.write_bytes(whole[:-9])
    assert (as_json(*batch, *flags, 0.8), output.read_bytes(), len(mock.bodies)) == (summary, whole, 4)
    assert "--overwrite" in run(*batch, *flags, 0.5, status=1).stderr


def test_without_the_flag_nothing_is_asked_or_added(batch):
    assert "doubtful" not in as_json(*batch, "-o", "out.csv")
    assert b"confidence" not in Path("out.csv").read_bytes()


def test_a_server_that_gives_no_confidence_passes_no_row(batch, mock):
    mock.answer = lambda *_: completion(OUTPUT, ignored_fields=["field_confidence"])
    result = run(*batch, "--min-confidence", 0.8, status=1)
    assert not result.stdout and "gives no field_confidence" in result.stderr
