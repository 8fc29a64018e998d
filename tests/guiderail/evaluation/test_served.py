"""`eval` and `batch --min-confidence` against a served tiny model and its registry."""

import json

import pytest

from tests.support.commands import as_json, run, written

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("addressed")]


def register(subject, schema):
    run("schema", "register", subject, written("schema.json", json.dumps(schema)))


def test_a_registered_version_is_held_against_the_labelled_one():
    register("eval-part", {"properties": {"size": {"const": 7}}, "required": ["size"], "type": "object"})
    for kind in ("box", "bag"):
        properties = {"kind": {"const": kind}, "part": {"$ref": "registry:eval-part/1"}}
        register("eval", {"type": "object", "properties": properties, "required": [*properties]})
    run("schema", "label", "eval", "production", 1)
    rows = written("rows.csv", "text,kind,part.size\n" + "".join(f"row {n},Box,7.0\n" for n in range(7)))
    findings = as_json("eval", rows, "--registry", "eval/latest", "--baseline-registry", "eval/production", status=3)
    assert [one["grammar"] for one in findings["versions"].values()] == ["eval/1", "eval/2"]
    assert [(one["field"], one["candidate"]["right"], one["verdict"]) for one in findings["fields"]] == [
        ("/kind", 0, "worse"),
        ("/part/size", 7, "noise"),
    ]


def test_under_a_regex_the_whole_text_is_the_field():
    rows = written("rows.csv", "text,expected\na,007\nb,7")
    (field,) = as_json("eval", rows, "--schema", written("a.regex", "007"))["fields"]
    assert (field["field"], field["candidate"]["right"]) == ("", 1)


def test_batch_keeps_just_the_rows_that_a_threshold_of_eval_counts():
    schema = {"type": "object", "properties": {"a/b": {"enum": ["low", "high"]}}, "required": ["a/b"]}
    flags = "--schema", written("s.json", json.dumps(schema)), "--concurrency", 1
    rows = written("rows.csv", "text\n" + "".join(f"row {'x ' * n}\n" for n in range(4)))
    records = [json.loads(line) for line in run("batch", rows, *flags, "--min-confidence", 0).stdout.splitlines()]
    records.sort(key=lambda record: -record["confidence"]["/a~1b"])
    # The two surest are labelled as they were answered, and the others as they were not.
    lines = (one["input"] | (one["output"] if rank < 2 else {"a/b": "other"}) for rank, one in enumerate(records))
    findings = as_json("eval", written("labelled.jsonl", "\n".join(map(json.dumps, lines))), *flags)
    cut = findings["whole_row"]["candidate"]["confidence"]["observed"]
    assert (cut["kept"], cut["right"]) == (2, 2)
    assert findings["fields"][0]["candidate"]["confidence"]["observed"] == cut
    marked = map(json.loads, run("batch", rows, *flags, "--min-confidence", cut["threshold"]).stdout.splitlines())
    assert {one["line"] for one in marked if "doubtful_fields" in one} == {one["line"] for one in records[2:]}
