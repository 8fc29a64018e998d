"""Which of `whitespace`, `key_order` and `extra_keys` hold for a request."""

import json

from decode_service.frontend.constraints.stated import constraint_of
from decode_service.frontend.request.bodies import Body
from guiderail_shared.grammar.source import SERVED
from tests.support.services import serve


def options(defaults=SERVED, task_kind=None, **given):
    fields = {"structured_outputs": {"json_object": True, **given}, "task_kind": task_kind}
    found = constraint_of(Body.of(fields), defaults).options
    return found.whitespace, found.key_order, found.extra_keys


def test_the_model_keeps_its_layout_unless_the_request_says_otherwise():
    assert options() == ("flexible", "auto", "auto")
    assert options(disable_any_whitespace=True, key_order="declared") == ("spaced", "declared", "auto")


def test_a_default_of_any_order_does_not_refuse_a_relaxed_tail():
    assert options(SERVED.model_copy(update={"key_order": "any"}), "mixed")[1] == "auto"


def test_flags_set_the_defaults_and_a_request_overrides_them(tiny_model, tmp_path):
    schema = {"type": "object", "properties": {"z": {"const": 1}, "a": {"const": [1, 2]}}, "required": ["z", "a"]}
    flags = "--whitespace", "compact", "--key-order", "any", "--extra-keys", "declared"
    with serve(tiny_model, tmp_path, *flags) as served:

        def text(**given):
            body = {"structured_outputs": {"json": schema | {"additionalProperties": True}, **given}}
            fields = {"temperature": 0, "logit_bias": {"64": 100, "11": 50}}  # The tokens of `a` and the comma.
            return served.client.completions.create(model=None, prompt="a", extra_body=body, **fields).choices[0].text

        assert text() == '{"a":[1,2],"z":1}'
        assert text(whitespace="spaced", key_order="declared") == json.dumps({"z": 1, "a": [1, 2]})
