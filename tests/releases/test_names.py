"""A release's exported names, commands, flags and variables."""

import pytest

from tests.releases import record
from tests.releases.promises import losses, recorded_in


def test_its_exported_names_take_the_same_arguments(release):
    assert losses(recorded_in(release, "exports"), record.describe_exports()) == []


def test_its_commands_take_the_same_arguments(release):
    assert losses(recorded_in(release, "commands"), record.describe_commands()) == []


def test_each_spelling_of_its_flags_and_each_variable_is_parsed(release, monkeypatch):
    """The services rewrite their command lines, so a flag that is declared may still not get through."""
    entries, commands = recorded_in(release, "commands"), record.commands()
    for name, flag in entries.items():
        words = name.partition(" -")[0]
        if "spellings" not in flag:
            continue
        command, is_switch = commands[words], flag["type"] == "bool"
        (parameter,) = (one for one in command.params if flag["spellings"][0] in one.opts)
        needed = [word for one in entries[words]["required"] for word in ([one, "1"] if one[0] == "-" else ["1"])]
        text = "true" if is_switch else example(flag)

        def parsed(*arguments, command=command, words=words, needed=needed, parameter=parameter):
            value = command.make_context(words, [*needed, *arguments]).params[parameter.name]
            return str(value[0] if parameter.multiple else value).lower()

        for spelling in flag["spellings"]:
            assert parsed(spelling, *[text] * (not is_switch)) == text, name
        for negation in flag.get("negations", ()):
            assert parsed(negation) == "false", name
        if "variable" in flag:
            with monkeypatch.context() as patch:
                patch.setenv(flag["variable"], text)
                assert parsed() == text, name


def example(flag):
    """Return a value that the flag takes, other than its default."""
    if "enum" in flag:
        return next(one for one in flag["enum"] if one != flag.get("default")).lower()
    return {"int": str(int(flag.get("minimum", 0)) + 7), "float": "0.75"}.get(flag["type"], "sixteen-letters-or-more")


@pytest.mark.parametrize(
    ("today", "count"),
    [
        ({"a": {"enum": [2, 3, 1], "maximum": 9, "required": []}, "b": [{"y": 2}, {"x": 1, "z": 3}], "c": 1}, 0),
        ({"a": {}, "b": [{"x": 1}]}, 0),
        ({"a": {"enum": [1], "maximum": 4, "minimum": 0, "required": ["p", "q"]}, "b": [{"x": 1}]}, 4),
        ({"b": [{"x": True}]}, 2),
        ({"a": {}, "b": []}, 1),
    ],
)
def test_a_loss_is_told_from_an_addition(today, count):
    assert len(losses({"a": {"enum": [1, 2], "maximum": 5, "required": ["p"]}, "b": [{"x": 1}]}, today)) == count
