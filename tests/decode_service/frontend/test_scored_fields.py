import pytest

from benchmarks.local_frontend import read
from decode_service.frontend.tools.marked import marked_token
from tests.support.call_templates import FAMILIES, frontend_of, offering, written
from tests.support.scripts import closed

LAMP = closed(
    mode={"enum": ["dim", 'very "bright"', ""]},
    on="boolean",
    level={"enum": [1, 12]},
    tags={"type": "array", "items": {"enum": ["a", "b"]}},
    note="string",
)
ARGUMENTS = {"mode": "dim", "on": True, "level": 12, "tags": ["a"], "note": "Lima"}
CHANGES = [("mode", 'very "bright"'), ("mode", ""), ("on", False), ("level", 1), ("tags", ["b"])]


@pytest.mark.parametrize("name", FAMILIES)
def test_an_option_in_a_values_place_gives_the_call_that_has_that_option(name):
    frontend = frontend_of(name)

    def reply(arguments):
        tokens = frontend.encode(written(name, arguments))
        return tokens, b"".join(marked_token(token, frontend.vocabulary) for token in tokens)

    tokens, text = reply(ARGUMENTS)
    read(builder := frontend.prepare(offering(LAMP) | {"reasoning_effort": "none"}), tokens)
    fields = {field.span.pointer.removeprefix("/tool_calls/0/"): field for field in builder.fields()}
    assert {key: field.own for key, field in fields.items()} == {
        "mode": "dim",
        "on": "true",
        "level": "12",
        "tags/0": "a",
        "note": None,
    }
    for (key, value), option in zip(CHANGES, ['very "bright"', "", "false", "1", "b"], strict=True):
        (_, start, end), options, *_ = fields.get(key) or fields[f"{key}/0"]
        assert text[:start] + options[option].encode() + text[end:] == reply(ARGUMENTS | {key: value})[1]
