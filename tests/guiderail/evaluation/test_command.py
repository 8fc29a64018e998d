"""`guiderail eval` from its flags to its output, against a server whose answers the test sets."""

import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from typer.testing import CliRunner

from guiderail.cli import app
from guiderail.commands import sending
from tests.support.commands import as_json, run, written
from tests.support.mock_server import completion, mock_server, refusal
from tests.support.services import free_port

PROPERTIES = {"name": {"type": "string"}, "count": {"type": "integer"}, "note": {"type": "string"}}
ROWS = 12


def schema_file(name, /, **changes):
    properties = {key: one for key, one in (PROPERTIES | changes).items() if one}
    return written(name, json.dumps({"properties": properties}))


def answer(text, body):
    """Answer row `n` as far as the schema lets it. Counts below 3 are wrong, and are the least sure."""
    n, properties = int(text.split()[-1]), json.loads(body["structured_outputs"]["json"])["properties"]
    bound = properties.get("name", {}).get("maxLength")
    values = {"name": f"name {n}"[:bound], "count": n if n >= 3 else 99, "note": None}
    values = {key: value for key, value in values.items() if key in properties}
    confidence = {f"/{key}": n / 20 if key == "count" else 0.9 for key in values}
    overruled = [{"field": "/name", "keyword": "maxLength"}] if bound else []
    return completion(
        values, overruled_fields=overruled, confidence=confidence if body.get("field_confidence") else None
    )


@pytest.fixture
def command(mock):
    mock.answer = answer
    rows = written("rows.csv", "text,name,count,note\n" + "".join(f"row {n},Name {n},{n},\n" for n in range(ROWS)))
    return "eval", rows, "--schema", schema_file("s.json")


def verdicts(findings):
    return {one["field"]: one["verdict"] for one in findings["fields"]}


def test_one_version_gets_its_accuracy_thresholds_and_worst_rows(command, mock):
    findings = as_json(*command, "--worst", 2)
    assert [one["candidate"]["accuracy"] for one in findings["fields"]] == [1, 0.75, 1]
    whole = findings["whole_row"]["candidate"]
    assert whole["interval"] == pytest.approx([0.428, 0.945], abs=1e-3) and whole["confidence"]["assured"] is None
    assert whole["confidence"]["observed"] == {
        "threshold": 0.15,
        "kept": 9,
        "right": 9,
        "precision": 1,
        "coverage": 0.75,
    }
    assert [(row["line"], row["fields"][0]["expected"]) for row in findings["worst_rows"]] == [(4, 2), (3, 1)]
    assert findings["versions"]["candidate"]["completion_tokens_per_row"] == 4
    assert "at least 104 rows" in findings["notes"][-1] and "Name" not in json.dumps(mock.bodies)
    shown = run(*command, "--min-accuracy", 0.8, status=3).stdout
    assert "75.0 [42, 95]" in shown and "Below --min-accuracy: /count." in shown


def test_a_version_does_not_differ_from_itself(command, mock):
    shown = run(*command, "--baseline-schema", "s.json").stdout
    assert shown.count("noise") == 5 and "No difference beyond noise in 12 rows" in shown
    assert len({body["cache_salt"] for body in mock.bodies[2:]}) == 2


def test_a_loss_is_found_and_named_and_a_gain_passes(command):
    short = schema_file("short.json", name={"type": "string", "maxLength": 2})
    findings = as_json(*command, "--schema", short, "--baseline-schema", "s.json", status=3)
    assert (findings["outcome"], findings["lost_fields"]) == ("loss", ["/name"])
    name = findings["fields"][0]
    assert (name["difference"]["lost"], name["candidate"]["overruled"], name["baseline"]["overruled"]) == (12, 12, 0)
    assert name["difference"]["adjusted_p_value"] == pytest.approx(4 * 2 / 2**12)
    assert verdicts(as_json(*command, "--baseline-schema", short))["/name"] == "better"
    strict = as_json(*command, "--schema", short, "--baseline-schema", "s.json", "--alpha", 0.001, status=1)
    assert verdicts(strict)["/name"] == "noise"


def test_a_field_that_one_version_lacks_is_new_or_dropped(command):
    fewer = schema_file("fewer.json", count=None)
    findings = as_json(*command, "--baseline-schema", fewer)
    assert verdicts(findings)["/count"] == "new" and findings["whole_row"]["candidate"]["accuracy"] == 1
    dropping = *command, "--schema", fewer, "--baseline-schema", "s.json"
    assert "Dropped from the baseline: /count." in run(*dropping, status=3).stdout
    run(*dropping, "--ignore", "count")


def test_a_baseline_has_its_own_prompt_fields_and_server_which_may_refuse_field_confidence(command, mock):
    with mock_server() as old:
        old.answer = lambda text, body: (
            refusal("Extra inputs are not permitted: field_confidence")
            if "field_confidence" in body
            else answer(text, body)
        )
        own = {"url": old.url, "prompt": "Old {text}", "system": "", "field": "model=old", "api-key": "old"}
        flags = [word for name, value in own.items() for word in (f"--baseline-{name}", value)]
        findings = as_json(*command, *flags, "--system", "New", "--field", "top_p=0.5", "--api-key", "new")
    assert (old.keys, mock.keys) == ({"Bearer old"}, {"Bearer new"})
    seen = [
        (body["messages"][0]["content"][:3], body.get("model"), body["top_p"])
        for body in (old.bodies[-1], mock.bodies[-1])
    ]
    assert seen == [("Old", "old", 0.5), ("New", None, 0.5)]
    assert [bool(findings["whole_row"][role]["confidence"]) for role in ("baseline", "candidate")] == [False, True]


def test_a_server_that_ignores_field_confidence_still_gets_its_accuracy(command, mock):
    mock.answer = lambda text, body: answer(text, body | {"field_confidence": False})
    shown = run(*command, "--report", "r.html").stdout
    assert "9 of 12 rows are right" in shown and "gave no field_confidence" in shown and "observed" not in shown


def test_a_refused_row_is_wrong_a_servers_fault_is_left_out_and_neither_passes(command, mock, monkeypatch):
    monkeypatch.setattr(sending, "_PAUSES", ())
    faults = {"row 5": refusal("too long", code="context_length_exceeded"), "row 6": refusal("broken", 500)}
    mock.answer = lambda text, body: faults.get(text) or answer(text, body)
    written("rows.csv", Path("rows.csv").read_text() + "row 12,a,many,\n")
    result = run(*command, "--json", status=1)
    findings = json.loads(result.stdout)
    name = findings["fields"][0]["candidate"]
    assert (findings["outcome"], name["rows"], name["right"], name["failed"]) == ("error", 11, 10, 1)
    assert [line.split()[1] for line in result.stderr.splitlines()] == ["14", "8,", "7,"]


@pytest.mark.parametrize(
    ("flags", "reply", "cause"),
    [
        ([], refusal("too long", code="context_length_exceeded"), "every request of the candidate failed: too long"),
        ([], (200, "<html>"), "does not answer as OpenAI's API does"),
        (["--baseline-url", f"http://127.0.0.1:{free_port()}"], None, "cannot reach"),
        (["--baseline-registry", ""], None, "cannot be empty"),
        (["--report", "rows.csv"], None, "cannot be one of the input files"),
        (["--report", "none/r.html"], None, "not a folder"),
    ],
)
def test_an_error_is_one_line_and_is_not_a_loss(command, mock, monkeypatch, flags, reply, cause):
    monkeypatch.setattr(sending, "_PAUSES", ())
    mock.answer = lambda *_: reply
    (line,) = run(*command, *flags, status=1).stderr.splitlines()
    assert cause in line


def test_a_reply_that_is_one_value_is_one_test(mock):
    mock.answer = lambda _, body: completion(body.get("model", "low"), confidence={"": 0.5})
    rows = written("rows.csv", "text,label\n" + "".join(f"{n},High\n" for n in range(6)))
    flags = "--schema", written("s.json", '{"enum": ["low", "high"]}'), "--expected", "label"
    shown = run("eval", rows, *flags, "--baseline-field", "model=high", status=3).stdout
    assert "Worse than the baseline: the whole value." in shown and "0.031" in shown


def test_a_fall_does_not_pass_if_the_rows_are_too_few_to_show_any(command):
    written("rows.csv", "text,name,count\n" + "".join(f"row {n},Name {n},{n}\n" for n in range(6)))
    short = schema_file("short.json", name={"type": "string", "maxLength": 2})
    falling = *command, "--schema", short, "--baseline-schema", "s.json"
    findings = as_json(*falling, status=1)
    assert (findings["outcome"], findings["undecided_fields"]) == ("error", ["/name"])
    assert "too few rows to tell that from noise: /name." in run(*falling, status=1).stdout
    assert "any difference: that takes at least 7." in run(*command, "--baseline-schema", short).stdout


def test_a_fall_that_enough_rows_show_to_be_noise_passes(command, mock):
    def careless(text, body):
        return answer("row 5" if text == "row 4" and "model" not in body else text, body)

    mock.answer = careless
    findings = as_json(*command, "--baseline-field", "model=old")
    assert (findings["outcome"], findings["whole_row"]["difference"]["lost"]) == ("pass", 1)


def test_users_text_stays_text_in_the_terminal_and_the_page(mock):
    markup = '</pre><script src="//a">\x1b[2J[red]{{ 7 * 7 }}'
    mock.answer = lambda *_: completion({markup: markup}, confidence={"/" + markup.replace("/", "~1"): 0.5})
    rows = written("<i>.jsonl", json.dumps({"text": markup, "expected": {markup: markup * 2}, f"{markup}!": 1}))
    schema = written("s.json", json.dumps({"properties": {markup: {}}}))
    url = mock.url.replace("//", "//me:secret@")
    shown = run(
        "eval", rows, "--schema", schema, "--baseline-system", markup, "--report", "r.html", "--url", url
    ).stdout
    assert "[red]" in shown and "\x1b" not in shown
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(page := Path("r.html").read_text())
    assert markup in texts and "polyline" in tags and not tags & {"script", "i", "link", "img"} and "secret" not in page


def test_an_output_that_cannot_hold_a_replys_characters_gets_escapes(command, mock):
    mock.answer = lambda *_: completion({"name": "\u8336"})
    result = CliRunner(charset="cp1252").invoke(app, command)
    assert result.exit_code == 0 and '"\\u8336"' in result.stdout


def test_it_needs_only_the_base_install(command, mock):
    heavy = {"numpy", "torch", "aiohttp", "numba", "transformers"}
    program = f"import sys; sys.modules.update(dict.fromkeys({heavy})); from guiderail.cli import app; app()"
    environment = {"PYTHONPATH": ":".join(sys.path)}
    flags = "--report", "r.html", "--url", mock.url
    subprocess.run([sys.executable, "-c", program, *command, *flags], env=environment, check=True)
    assert "9 of 12 rows are right" in Path("r.html").read_text()
