"""A schema that refers to other documents, as it is enforced and as a model is shown it."""

import json

import pytest

from compiler_service import GrammarError
from compiler_service.compile.compiler import compile_source
from compiler_service.frontends.json_schema.showing import show
from guiderail_shared.grammar.source import CompileOptions
from tests.support.matching import accepts

ID = "https://example.com/list.json"
TREE = {"$id": "https://example.com/tree", "$dynamicAnchor": "node", "type": "array", "items": {"$dynamicRef": "#node"}}


def allowed(schema, references, *values):
    snapshot = compile_source(schema, "json_schema", CompileOptions(), references)
    return [value for value in values if accepts(snapshot, json.dumps(value))]


@pytest.mark.parametrize("reference", ["#/$defs/item", "#item", f"{ID}#/$defs/item", "list.json#item", "item.json"])
def test_versions_with_one_id_each_resolve_their_own_references(reference):
    def version(kind, **more):
        item = {"type": kind, **({"$id": reference} if reference == "item.json" else {"$anchor": "item"})}
        return {"$id": ID, "$defs": {"item": item}, "items": {"$ref": reference}, **more}

    references = {"registry:l/1": version("integer"), "registry:l/2": version("boolean")}
    root = version("null", prefixItems=[{"$ref": "registry:l/1"}, {"$ref": "registry:l/2#/items"}])
    good = [[1], True, None]
    assert allowed(root, references, good, [[True]], [[None]], [[1], 1], [[1], None], [[1], True, 1]) == [good]


def test_a_dynamic_anchor_reaches_into_another_document_unless_ids_clash():
    short = {"$id": "https://example.com/short", "$dynamicAnchor": "node", "$ref": "registry:tree/1", "maxItems": 1}
    assert allowed(short, {"registry:tree/1": TREE}, [[[]]], [[[], []]]) == [[[[]]]]
    with pytest.raises(GrammarError, match="two schemas have the id"):
        allowed(short | {"$id": TREE["$id"]}, {"registry:tree/1": TREE})


def test_a_model_is_shown_what_is_enforced_beside_a_reference():
    hidden = {"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "other", "type": "string", "title": "T"}
    assert json.loads(show(hidden, {"other": {"type": "integer"}})) == {"type": "integer", "title": "T"}
    both = {"$ref": "other", "required": ["y"], "dependentRequired": {"$id": ["x"]}}
    expected = {"required": ["x", "y"], "dependentRequired": {"$id": ["x"]}}
    assert json.loads(show(both, {"other": {"required": ["x"]}})) == expected
