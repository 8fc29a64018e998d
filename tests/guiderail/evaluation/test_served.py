"""`eval` and `batch --min-confidence` against a served tiny model and its registry."""

import json

import pytest

from tests.support.commands import as_json, run, written

pytestmark = pytest.mark.usefixtures("addressed")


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
