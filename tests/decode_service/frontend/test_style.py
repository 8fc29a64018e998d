"""Which of `whitespace`, `key_order` and `extra_keys` hold for a request."""

from decode_service.frontend.constraints.stated import constraint_of
from decode_service.frontend.request.bodies import Body
from guiderail_shared.grammar.source import SERVED


def options(defaults=SERVED, task_kind=None, **given):
    fields = {"structured_outputs": {"json_object": True, **given}, "task_kind": task_kind}
    found = constraint_of(Body.of(fields), defaults).options
    return found.whitespace, found.key_order, found.extra_keys


def test_the_model_keeps_its_layout_unless_the_request_says_otherwise():
    assert options() == ("flexible", "auto", "auto")
    assert options(disable_any_whitespace=True, key_order="declared") == ("spaced", "declared", "auto")


def test_a_default_of_any_order_does_not_refuse_a_relaxed_tail():
    assert options(SERVED.model_copy(update={"key_order": "any"}), "mixed")[1] == "auto"
