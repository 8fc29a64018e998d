"""The commands for daily work, against a served tiny model."""

import csv
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletion

from tests.support.commands import as_json, run, written
from tests.support.paths import EXAMPLES
from tests.support.schemas import is_valid
from tests.support.services import COMMAND, free_port

TICKET, TICKETS = EXAMPLES / "ticket.json", EXAMPLES / "tickets.csv"
SCHEMA = json.loads(TICKET.read_text())


pytestmark = pytest.mark.usefixtures("addressed")


def test_a_subject_is_registered_compared_labelled_and_deleted():
    assert run("schema", "register", "a/b", TICKET).stdout.startswith("a/b/1\n")
    as_yaml = written("new.yaml", 'description: "[red]\\e[2J"\nenum: [no, 2]')
    assert as_json("schema", "register", "a/b", as_yaml)["version"] == 2
    assert "a/b" in as_json("schema", "list")
    run("schema", "label", "a/b", "live", "latest")
    assert as_json("schema", "list", "a/b") == [{"version": 1, "labels": []}, {"version": 2, "labels": ["live"]}]
    assert "live" in run("schema", "list", "a/b").stdout
    shown = run("schema", "show", "a/b", "live").stdout
    assert "[red]" in shown and "\x1b" not in shown and "decoders hold it" in shown
    lines = run("schema", "diff", "a/b", 1).stdout.splitlines()
    assert {'-  "type": "object",', '+    "no",'} <= set(lines)
    assert run("generate", "Hello", "--registry", "a/b/live").stdout in ('"no"\n', "2\n")
    run("schema", "label", "a/b", "live", "--remove")
    run("schema", "delete", "a/b", status=1, input="n\n")
    assert as_json("schema", "delete", "a/b", 2, "--yes") == {"deleted": [2]}
    assert as_json("schema", "delete", "a/b", "--permanent", "--yes") == {"deleted": [1, 2]}
    assert "not found" in run("schema", "show", "a/b", status=1).stderr


def test_a_guidance_file_is_checked_registered_and_enforced():
    text = 'start: "n"{2} /(x?)/ %json {"const": 7}\r\n  // as Windows saves it\r\n'
    Path("a.guidance").write_bytes(text.encode("utf-8-sig"))
    assert set(as_json("check", "a.guidance", "--text", "nnx7")["samples"]) <= {"nn7", "nnx7"}
    assert "--type guidance" in run("check", written("a.lark", text), status=1).stderr
    run("schema", "register", "sevens", "a.lark", "--type", "guidance")
    assert as_json("schema", "register", "sevens", "a.guidance")["version"] == 1
    assert "(GUIDANCE)" in run("schema", "show", "sevens").stdout
    for constraint in (("--registry", "sevens/1"), ("--schema", "a.guidance")):
        assert run("generate", "Hello", *constraint).stdout in ("nn7\n", "nnx7\n")


def test_check_reports_samples_and_where_a_text_stops_matching():
    found = as_json("check", TICKET, "--samples", 4, "--text", '{\n "product":"a","priority":"low"}')
    assert found["match"]["matches"] and found["report"]["states"]
    assert len(found["samples"]) == 4 and all(is_valid(SCHEMA, sample) for sample in found["samples"])
    wrong = run("check", TICKET, "--text-file", written("t", '{"product": "a",\n"priority": "soon"}\n'), status=1)
    assert "line 2, column 14" in wrong.stdout
    unknown = written("w.json", '{"format": "colour"}')
    assert "warning: #/format" in run("check", unknown).stdout
    run("check", unknown, "--strict", status=1)


@pytest.mark.parametrize(
    ("name", "text", "place"),
    [("a.lark", 'start: "a"\n  | b', "a.lark:2:5: "), ("a.json", '{"items": {"type": 3}}', "a.json#/items/type: ")],
)
def test_a_bad_grammar_gets_its_place(name, text, place):
    assert run("check", written(name, text), status=1).stderr.startswith(place)
    assert as_json("check", name, status=1)["error"]["message"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "missing.json"], "missing.json: No such file"),
        (["generate", "a", "--url", f"http://127.0.0.1:{free_port()}"], "cannot reach"),
        (["generate", "a", "--url", "localhost:1"], "cannot reach"),
        (["generate", "a", "--schema", TICKETS], "not valid JSON"),
        (["batch", TICKETS, "--prompt", "{id}"], "--schema or --registry"),
        (["batch", TICKETS, "--schema", TICKET], "no header"),
        (["batch", TICKETS, "--schema", TICKET, "-o", TICKETS, "--overwrite"], "cannot be the input"),
        (["batch", TICKETS, "--registry", "nobody/1", "--prompt", "{id}"], "not found"),
        (["batch", TICKETS, "--schema", TICKET, "--prompt", "{id}", "--max-tokens", 2], "no valid reply fits"),
        (["generate", "a", "--api-key", "“key”"], "not usable text"),
        (["generate", "a", "--field", "top_p"], "NAME=VALUE"),
        (["generate", "a", "--field", "stream=false"], "cannot set stream"),
        (["generate", "a", "--field", "stop=[a]"], "not valid JSON"),
        (["generate", "a", "--field", "top_p=2"], "top_p"),
        (["batch", TICKETS, "--schema", TICKET, "--prompt", "{id}", "--field", "top_p=2"], "top_p"),
        (["bench", TICKETS, "--schema", TICKETS], "not a JSON Schema"),
    ],
)
def test_a_mistake_is_one_line(arguments, cause):
    (line,) = run(*arguments, status=1).stderr.splitlines()
    assert line.startswith("guiderail: ") and cause in line


def test_generate_streams_a_valid_reply_and_says_when_it_was_closed():
    reply = as_json("generate", "-", "--schema", TICKET, input="Hello")
    assert is_valid(SCHEMA, reply["text"]) and reply["usage"]["completion_tokens"]
    assert run("generate", "Hello", "--schema", TICKET).stdout == reply["text"] + "\n"
    endless = written("a.regex", "a{5}|a{5}b{90}|c{90}\n")
    assert "budget" in run("generate", "Hello", "--schema", TICKET, "--max-tokens", 36).stderr
    assert run("generate", "Hello", "--schema", endless, "--max-tokens", 9).stdout == "aaaaa\n"


def test_a_piped_prompt_reads_the_same_however_it_was_saved():
    saved = "é\nb".encode(), "é\r\nb".encode("utf-8-sig"), "é\r\nb".encode("utf-16")
    replies = [as_json("generate", "-", "--max-tokens", 4, input=data) for data in saved]
    assert len({(reply["text"], reply["usage"]["prompt_tokens"]) for reply in replies}) == 1
    assert "is empty" in run("generate", "-", input="", status=1).stderr


def test_blank_lines_at_the_end_of_a_file_are_not_a_part_of_a_regex_or_a_document():
    regex = written("a.regex", "ab\n  \n\t")
    assert run("generate", "Hello", "--schema", regex).stdout == "ab\n"
    run("check", regex, "--text", "ab")
    run("check", written("a.json", '{"const": 1}'), "--text-file", written("one.json", "1 \n\n"))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [("a.regex", "\n", "is empty"), ("a.json", '{"name": "a", "schema": {"const": 1}}', "wraps a schema")],
)
def test_a_file_that_would_constrain_by_mistake_is_refused(name, text, cause):
    assert f"{name} {cause}" in run("generate", "Hello", "--schema", written(name, text), status=1).stderr


def test_batch_goes_on_past_bad_rows_and_writes_a_csv():
    rows = written("in.csv", "id;text\n1;=cmd\n2;\n3;" + "long " * 300 + "\n4;last\n")
    summary = as_json("batch", rows, "--schema", TICKET, "-o", "out.csv", status=1)
    assert summary == {"rows": 4, "ok": summary["ok"], "overruled": 2 - summary["ok"], "closed": 0, "error": 2}
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        first, empty, long, last = csv.DictReader(file)
    assert (first["text"], last["id"], last["output.priority"] in ("low", "high")) == ("'=cmd", "4", True)
    assert is_valid(SCHEMA, first["output"]) and "empty" in empty["error"] and "context" in long["error"]
    assert as_json("batch", rows, "--schema", TICKET, "-o", "out.csv", status=1) == summary
    assert "--overwrite" in run("batch", rows, "--schema", TICKET, "-o", "out.csv", "--seed", 1, status=1).stderr


SHORT = '{"type": "string", "maxLength": 2}'
STUBBORN = "--field", 'logit_bias={"64": 100}'  # The token of `a`.


def test_generate_and_batch_send_any_field_and_say_what_the_schema_overruled():
    schema, rows = written("short.json", SHORT), written("in.txt", "one\n")
    result = run("generate", "Hello", "--schema", schema, *STUBBORN)
    assert result.stdout == '"aa"\n' and "overruled the model at the whole value (maxLength)" in result.stderr
    assert not run("generate", "Hello", "--schema", schema, *STUBBORN, "--field", "overruled_fields=false").stderr
    result = run("batch", rows, "--schema", schema, *STUBBORN)
    record = json.loads(result.stdout)
    assert (record["status"], record["overruled_fields"]) == ("overruled", [{"field": "", "keyword": "maxLength"}])
    assert "0 ok, 1 overruled" in result.stderr
    for _ in range(2):  # The second run only reads the first one's output.
        assert as_json("batch", rows, "--schema", schema, *STUBBORN, "-o", "out.csv")["overruled"] == 1
    assert b'"the whole value (maxLength)","overruled"' in Path("out.csv").read_bytes()
    assert "--overwrite" in run("batch", rows, "--schema", schema, "-o", "out.csv", status=1).stderr


def test_a_dotted_field_joins_the_constraint():
    schema = written("pair.json", '{"const": [1, 2]}')
    for field in ("structured_outputs.whitespace=compact", 'structured_outputs={"whitespace": "compact"}'):
        assert run("generate", "Hello", "--schema", schema, "--field", field).stdout == "[1,2]\n"
    figures = as_json("bench", written("in.txt", "a"), "--schema", schema, "--field", "schema_in_prompt=true")
    assert [own["failed"] for own in figures.values()] == [0, 0]


def test_a_batch_does_not_resume_under_another_version():
    arguments = "batch", TICKETS, "--registry", "moving/latest", "--prompt", "{message}", "-o", "out.jsonl"
    for status, source in enumerate(("a", "b")):
        run("schema", "register", "moving", written("a.regex", source))
        run(*arguments, status=status)
    assert [json.loads(line)["output"] for line in Path("out.jsonl").read_bytes().splitlines()] == ["a"] * 3


def test_a_batch_has_its_output_to_itself_and_once_killed_resumes_without_loss_or_repeats(served):
    rows = written("in.jsonl", "".join(f'{{"text": "row {number}"}}\n' for number in range(60)))
    arguments, output = ["batch", rows, "--schema", TICKET, "-o", "out.jsonl"], Path("out.jsonl")
    environment = os.environ | {"PYTHONPATH": str(EXAMPLES.parent)}
    with subprocess.Popen([*COMMAND, *map(str, arguments), "--concurrency", "1"], env=environment) as process:
        while process.poll() is None and (not output.exists() or output.read_bytes().count(b"\n") < 3):
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        try:
            os.link(output, "alias.jsonl")
            for more in ([], ["--overwrite"], ["-o", "alias.jsonl"]):
                assert "another run is writing" in run(*arguments, *more, status=1).stderr
        finally:
            process.kill()
    kept = output.read_bytes()
    output.write_bytes(kept[:-9])
    served.wait(lambda: not served.metric("requests_running"))
    before = served.metric("requests_total")
    run(*arguments)
    assert served.metric("requests_total") - before == 60 - kept.count(b"\n") + 1 > 1
    records = [json.loads(line) for line in output.read_bytes().splitlines()]
    assert [record["input"]["text"] for record in records] == [f"row {number}" for number in range(60)]
    assert all(is_valid(SCHEMA, json.dumps(record["output"])) for record in records)


CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_completion_tokens": 9}


def holding(value):
    return {"name": "a", "schema": {"const": value}}


def batch_file(*requests):
    lines = (
        {"custom_id": f"r{number}", "method": "POST", "url": f"/v1/{route}", "body": body}
        for number, (route, body) in enumerate(requests)
    )
    return written("in.jsonl", "\n".join(map(json.dumps, lines)))


def records_in(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def test_a_batch_file_gets_results_in_openais_format_which_resume(served):
    rows = batch_file(
        ("chat/completions", CHAT | {"response_format": {"type": "json_schema", "json_schema": holding([1])}}),
        ("chat/completions", CHAT | {"guided_regex": "("}),
        ("chat/completions", CHAT | {"model": "another"}),
        ("embeddings", {"input": "a"}),
        ("completions", {"prompt": "a", "guided_regex": "b", "n": 2, "stream": True}),
        ("responses", {"input": "a", "text": {"format": {"type": "json_schema", **holding(7)}}}),
    )
    assert as_json("batch", rows, "-o", "out.jsonl", status=1)["error"] == 3
    records = records_in("out.jsonl")
    assert [record["custom_id"] for record in records] == [f"r{number}" for number in range(6)]
    assert {frozenset(record) for record in records} == {frozenset(["id", "custom_id", "response", "error"])}
    assert [
        (one["response"] and one["response"]["status_code"], one["error"] and one["error"]["code"]) for one in records
    ] == [
        (200, None),
        (400, "invalid_grammar"),
        (404, "model_not_found"),
        (None, "invalid_request"),
        (200, None),
        (200, None),
    ]
    first = records[0]["response"]
    assert json.loads(ChatCompletion.model_validate(first["body"]).choices[0].message.content) == [1]
    assert first["request_id"] in served.log.read_text()

    Path("out.jsonl").write_bytes(Path("out.jsonl").read_bytes()[:-30])
    assert as_json("batch", rows, "-o", "out.jsonl", status=1)["error"] == 3
    resumed = records_in("out.jsonl")
    assert resumed[:5] == records[:5] and [resumed[5]["id"]] == [record["id"] for record in records[5:]]
    assert "--overwrite" in run("batch", rows, "-o", "out.jsonl", "--format", "jsonl", status=1).stderr
    run("batch", rows, "-o", "own.jsonl", "--format", "jsonl", status=1)
    assert [record.get("output") for record in records_in("own.jsonl")] == [[1], None, None, None, ["b", "b"], 7]


def test_flags_replace_the_fields_of_a_batch_file(served):
    rows = batch_file(("chat/completions", CHAT | {"model": "gpt"}), ("responses", {"model": "gpt", "input": "a"}))
    assert "--field model=NAME" in run("batch", rows, "-o", "out.jsonl", status=1).stderr
    flags = "-o", "out.jsonl", "--max-tokens", 2, "--field", f"model={served.client.models.list().data[0].id}"
    assert "line 1" not in run("batch", rows, *flags, "--schema", written("a.json", '{"type": 3}'), status=1).stderr
    run("batch", rows, *flags, "--field", "ignore_eos=true")
    chat, response = (record["response"]["body"]["usage"] for record in records_in("out.jsonl"))
    assert chat["completion_tokens"] == response["output_tokens"] == 2
    assert "--system" in run("batch", rows, "--system", "a", status=1).stderr
    written(rows, Path(rows).read_text() + '\n{"prompt": "a"}')
    assert "line 3 is not" in run("batch", rows, status=1).stderr


def test_prompts_can_get_results_in_openais_format():
    rows, schema = written("in.csv", "custom_id,text\nmine,a\n,b"), written("short.json", SHORT)
    lines = run("batch", rows, "--schema", schema, "--format", "openai").stdout.splitlines()
    assert [json.loads(line)["custom_id"] for line in lines] == ["mine", "line-3"]


def test_bench_judges_plain_and_constrained_replies():
    arguments = "bench", TICKETS, "--schema", TICKET, "--prompt", "{message}", "--max-tokens", 60
    figures = as_json(*arguments, "--requests", 6)
    assert [(own["invalid_rate"], own["failed"]) for own in figures.values()] == [(1, 0), (0, 0)]
    assert all(own["tokens_per_second"] > 0 < own["p95_seconds"] for own in figures.values())
    assert "constrained" in run(*arguments).stdout
