"""What is reported of a reply stays in proportion to it, however deep it is."""

import json
from types import SimpleNamespace

from decode_service.frontend.output.json_fields import closed_fields
from decode_service.frontend.output.overruled import Wish, overruled_fields
from decode_service.frontend.output.stream_notes import StreamNotes
from decode_service.frontend.request.bodies import StreamOptions

DEEP = b"[" * 4_000 + b"]" * 4_000


def test_closed_fields_end_at_the_limits_on_a_pointer():
    assert closed_fields(DEEP, 4_000) == ["/0" * depth for depth in range(65)]
    assert closed_fields(json.dumps({"k" * 2_000: [[1]], "b": [2]}).encode(), 0) == ["/b", "/b/0"]


def test_a_value_that_is_too_deep_to_parse_is_announced_as_text():
    notes = StreamNotes(StreamOptions(include_fields=True), SimpleNamespace(answer=SimpleNamespace(is_json=True)))
    for byte in b'{"a": ' + DEEP + b', "b": [1]}':
        notes.see_answer(bytes([byte]), is_closing=False)
    *inner, whole, one, ones = notes.drain()["fields"]
    assert (len(inner), whole["pointer"], whole["text"]) == (63, "/a", DEEP.decode())
    assert [(field["pointer"], field["value"]) for field in (one, ones)] == [("/b/0", 1), ("/b", [1])]


def test_a_wish_inside_a_value_without_a_name_is_not_blamed_on_another():
    outline = json.dumps([[{"type": "array", "prefixItems": [], "items": [0], "maxItems": 0}]])
    assert overruled_fields(DEEP, [Wish(4_001, b",")], outline) == []
    assert overruled_fields(DEEP, [Wish(7_999, b",")], outline) == [{"field": "", "keyword": "maxItems"}]
