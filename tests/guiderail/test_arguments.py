"""The command lines and files that people bring from `vllm serve`."""

import json
import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from guiderail.cli import app
from guiderail.commands import vllm_flags
from guiderail.commands.common import CommandError
from guiderail.commands.model_flags import ModelFlags

SERVE = typer.main.get_command(app).commands["serve"]


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def parsed(line):
    """The values that differ from the defaults."""
    found, defaults = (SERVE.make_context("serve", words).params for words in (shlex.split(line), []))
    changed = {name: value for name, value in found.items() if value != defaults[name]}
    return json.loads(json.dumps(changed))  # Some versions of Typer give tuples for lists.


def refusal(line, capsys):
    with pytest.raises(typer.Exit):
        parsed(line)
    (message,) = capsys.readouterr().err.splitlines()
    return message


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("a/b --revision v1", {"model": "a/b", "revision": "v1"}),
        ("--trust-remote-code a/b -tp 2", {"model": "a/b", "tp": 2}),
        ("--model=a_b --tensor_parallel_size=4 --dtype half", {"model": "a_b", "tp": 4, "dtype": "float16"}),
        ("--max-model-len 32k --max_num_batched_tokens 8K", {"max_model_len": 32_000, "max_num_batched_tokens": 8192}),
        (
            "--max-model-len 32.3k --kv-cache-memory-bytes 4G",
            {"max_model_len": 32_300, "kv_cache_memory_bytes": 1 << 32},
        ),
        ("-q fp8 --kv-cache-dtype fp8_e4m3", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        ("--max-model-len auto", {"max_model_len": -1}),
        ("--max-model-len -1 --port 1 --port 2", {"max_model_len": -1, "port": 2}),
        ("m --api-key a b --api-key=c", {"model": "m", "api_key": ["a", "b", "c"]}),
        ("m --served-model-name a 'b c'", {"model": "m", "served_model_name": '["a", "b c"]'}),
        ("""--allowed-origins '["http://a", "*"]'""", {"allowed_origins": ["http://a", "*"]}),
        ("--enforce-eager --no-enable_prefix_caching", {"enable_cuda_graphs": False, "enable_prefix_caching": False}),
        ("--no-enforce-eager -O3 -cc.mode=3 -pp 1 --cpu-offload-gb 0 --no-headless --seed 0", {}),
        (
            "m --enable-lora --lora-modules a=b c=d",
            {"model": "m", "enable_lora": True, "lora_modules": '["a=b", "c=d"]'},
        ),
        ("""--rope-scaling '{"factor":4}'""", {"hf_overrides": '{"rope_scaling": {"factor": 4}}'}),
        (
            """--hf-overrides '{"a":{"b":"1"}}' --hf_overrides.a.c_d x""",
            {"hf_overrides": '{"a": {"b": "1", "c_d": "x"}}'},
        ),
        (
            """--structured-outputs-config '{"backend":"guidance","disable_any_whitespace":true}'""",
            {"whitespace": "spaced"},
        ),
        ("""--speculative-config '{"method":"ngram","num_speculative_tokens":5}'""", {}),
    ],
)
def test_vllms_spellings(line, values):
    assert parsed(line) == values


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("m --cpu-offload-gb 2", "--cpu-offload-gb 2 cannot be honoured: weights"),
        ("m --headless", "--headless cannot be honoured: a model is split"),
        ("m -pp 2", "--pipeline-parallel-size 2 cannot be honoured"),
        ("m --pipeline_parallel_size=2", "--pipeline-parallel-size 2 cannot be honoured"),
        ("m --no-enable-chunked-prefill", "--no-enable-chunked-prefill cannot be honoured"),
        ("""m -sc '{"model": "a/draft"}'""", "second model"),
        ("m --structured-outputs-config.backnd auto", "backnd is not supported"),
        ("m --tool-call-parsr hermes", "did you mean --tool-call-parser?"),
        ("m --max-model-length 9", "did you mean --max-model-len?"),
        ("m --port.a 1", "has no keys"),
        ("m --tool-strict-level --port 1", "--tool-strict-level needs a value"),
        ("m --hf-overrides {a}", "not valid JSON"),
        ("m other", "'other' belongs to no flag"),
        ("--api-key secret a/model", "name the model first"),
        ("--config nowhere.yaml", "nowhere.yaml: No such file"),
    ],
)
def test_what_cannot_be_honoured_or_is_misspelt_is_refused_in_one_line(line, cause, capsys):
    assert cause in refusal(line, capsys)


@pytest.mark.parametrize("size", ["32kb", "1", "1.5", "k"])
def test_a_bad_size_is_refused(size):
    with pytest.raises(typer.BadParameter):
        parsed(f"--max-model-len {size}")


def test_a_flag_that_needs_no_action_gets_a_line_in_the_log(caplog, monkeypatch):
    monkeypatch.setattr("guiderail_shared.runtime.logs.start_logging", lambda: None)
    caplog.set_level("INFO", "guiderail")
    line = "serve m --enable-auto-tool-choice --tool-call-parser hermes --seed 3 --port 1"
    assert "both 1" in CliRunner().invoke(app, [*line.split(), "--registry-port", "1"]).stderr
    flags = [message.partition(" needs no action: ")[0] for message in caplog.messages]
    assert flags == ["--enable-auto-tool-choice", "--seed 3"]


def test_no_flag_is_both_guiderails_and_vllms_only():
    assert not {name.removeprefix("--") for one in SERVE.params for name in one.opts} & vllm_flags.VLLM_ONLY.keys()


CONFIG = """\
model: a/b  # A comment.
served_model_name: [1.10, café]
revision: 1e10
api-key: 0123
max-model-len: 32k
port: 1
quantization:
enforce-eager: True
enable-prefix-caching: no
headless: false
allow-unauthenticated: false
override-generation-config: {temperature: 0.5, top_k: 3}
default-chat-template-kwargs: {enable_thinking: no}
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_of_flags_yields_to_the_command_line(encoding, newline):
    Path("c.yaml").write_text(CONFIG, encoding, newline=newline)
    values = parsed("c/d --port 2 --config c.yaml --override-generation-config.top_k 4")
    assert json.loads(values.pop("served_model_name")) == ["1.10", "café"]
    assert values == {
        "model": "c/d",
        "revision": "1e10",
        "api_key": ["0123"],
        "max_model_len": 32_000,
        "port": 2,
        "enable_cuda_graphs": False,
        "enable_prefix_caching": False,
        "override_generation_config": '{"temperature": 0.5, "top_k": 4}',
        "default_chat_template_kwargs": '{"enable_thinking": false}',
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"port: 1\n\thost: a", "c.yaml, line 2"),
        (b"port: 1\nport: 2", "line 2: found duplicate key"),
        (b"model: caf\xe9", "UTF-8"),
        (b"", "is empty"),
        (b"port:\xc2\xa01\nhost: a", "no-break space"),
        (b"--port 1", "a flag and its value on each line"),
        (b"prot: 1", "c.yaml: prot is not one of Guiderail's flags"),
        (b"port: [1, 2]", "--port takes one value"),
        (b"enforce-eager: maybe", "true or false"),
        (b"config: c.yaml", "another file"),
        (b"headless: true", "cannot be honoured"),
    ],
)
def test_a_bad_file_of_flags_is_refused_with_the_cause(content, cause, capsys):
    Path("c.yaml").write_bytes(content)
    assert cause in refusal("--config c.yaml", capsys)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_chat_template_is_a_text_or_a_file(encoding):
    template = "é\n{{ messages[0].content }}"
    Path("t.jinja").write_text(template, encoding, newline="\r\n")
    assert [ModelFlags(chat_template=one).options().chat_template for one in (template, "t.jinja")] == [template] * 2
    Path("t.jinja").write_bytes(template.encode() + b"\xff")
    with pytest.raises(CommandError, match="not text"):
        ModelFlags(chat_template="t.jinja").options()


@pytest.mark.parametrize(
    ("ending", "is_stray"),
    [("%}\n", False), ("%}\n\n", True), ("%} \na", True), ("-%} \n\n", False), ("%}a\n\n", False)],
)
def test_whitespace_that_an_editor_left_in_a_template_is_kept_with_a_warning(ending, is_stray, caplog):
    Path("t.jinja").write_text(template := "{% if a %}\n{% endif " + ending)
    assert ModelFlags(chat_template="t.jinja").options().chat_template == template
    assert ("t.jinja, line 2" in caplog.text) == is_stray
