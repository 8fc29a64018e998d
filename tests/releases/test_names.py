"""A release's exported names, commands, flags and variables."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from guiderail.cli import app
from tests.releases import record
from tests.releases.promises import inlined, losses, promised_in, recorded_in


def test_its_exported_names_take_the_same_arguments(release):
    assert losses(recorded_in(release, "exports"), record.describe_exports()) == []


class InterceptedError(Exception):
    pass


@pytest.fixture
def settled_defaults(tmp_path, monkeypatch):
    """The values that commands settle on for flags that declare no default, so as to tell if they were given."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("guiderail_shared.runtime.logs.start_logging", lambda: None)
    Path("one.json").write_text('{"const": 1}')
    Path("rows.txt").write_text("one\n")

    def intercept(*arguments):
        raise InterceptedError(*arguments)

    def arguments_of(function, line):
        monkeypatch.setattr(function, intercept)
        with pytest.raises(InterceptedError) as raised:
            CliRunner().invoke(app, line, catch_exceptions=False)
        return raised.value.args

    (settings,) = arguments_of("decode_service.service.decode_service", "decode --port 0 --data-dir .")
    _, _, options, _ = arguments_of("compiler_service.analysis.inspection.compile_source", "check one.json")
    _, fields = arguments_of("guiderail.commands.batch.key_of", "batch rows.txt --schema one.json")
    switches = {"--enable-cuda-graphs": settings.features.cuda_graphs, "--enable-overlap": settings.features.overlap}
    return {
        # `serve` hands these flags to `decode`.
        **{f"{command} {flag}": value for command in ("serve", "decode") for flag, value in switches.items()},
        "check --key-order": options.key_order,
        "batch --temperature": fields["temperature"],
    }


def test_its_commands_take_the_same_arguments(release, settled_defaults):
    today = record.describe_commands()
    for flag, value in settled_defaults.items():
        today[flag].setdefault("default", value)
    assert losses(recorded_in(release, "commands"), today) == []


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


@pytest.mark.parametrize(
    ("name", "body", "field", "count"),
    [
        ("New", {}, {"additionalProperties": {"type": "string"}}, 0),
        ("Old", {}, {"additionalProperties": True}, 0),
        ("Old", {"additionalProperties": False}, {}, 1),
        ("New", {"required": ["a"]}, {"additionalProperties": {"type": "null"}}, 2),
    ],
)
def test_a_body_may_be_renamed_or_widened_but_not_narrowed(name, body, field, count):
    def routes(name, body, field):
        return inlined({"s POST /": {"body": {"$ref": name}}, f"s {name}": body, f"s {name}.a": field})

    recorded = routes("Old", {}, {"additionalProperties": {"type": "string"}})
    assert len(losses(recorded, routes(name, body, field))) == count


@pytest.mark.parametrize(
    ("body", "reason", "change", "count"),
    [
        ({}, "stop", {"total_tokens": 4}, 0),
        ({}, "stop", {"total_tokens": 5}, 1),
        ({}, "length", {"total_tokens": 4}, 1),
        ({}, "stop", {"hash": "b" * 64}, 1),
        ({"tools": []}, "stop", {"hash": "b" * 64}, 0),
        ({"tools": []}, "stop", {"hash": None}, 1),
    ],
)
def test_only_a_stop_token_and_the_hash_of_tools_may_differ(body, reason, change, count):
    reply = {"finish_reason": reason, "total_tokens": 3, "hash": "a" * 64}
    assert len(losses(promised_in({"body": body, "reply": reply}), {"body": body, "reply": reply | change})) == count
