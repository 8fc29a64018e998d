"""Describes the Guiderail that Python finds: its exported names, commands, routes, replies and metrics.

The tests call it on the checkout. As a program it records a release, so it imports only what a user could:

    git archive COMMIT | tar x -C /tmp/release
    .venv/bin/python -c "from tests.support.models import save_tiny_model; save_tiny_model('/tmp/tiny')"
    TEST_POSTGRES_BIN=... .venv/bin/python -m tests.support.databases \\
        env PYTHONPATH=/tmp/release:/tmp/release/shared:/tmp/release/migrations \\
        .venv/bin/python tests/releases/record.py tests/releases/COMMIT /tmp/tiny
"""

import inspect
import json
import os
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

import httpx2
from prometheus_client.parser import text_string_to_metric_families
from typer.main import get_command

import guiderail
from guiderail.cli import app

# The docstrings of these classes make only some members public.
PUBLIC_MEMBERS = {"Snapshot": {"from_bytes", "to_bytes", "warnings"}, "RuntimeEndpoint": {"__init__", "flush_cache"}}
NOT_BUILT_BY_USERS = ("Reply", "State")
PROTOCOLS = re.compile("__(init|a?enter|a?exit|contains|copy|getitem|setitem|iadd|len)__")
# Of these keys of a reply only the type is promised. They hold times, random names, prose or the results of heuristics.
VARYING = {
    *("created", "created_at", "completed_at", "call_id", "item_id", "revision", "sequence_number", "message"),
    *("sampled_tokens", "drafted_tokens", "forced_tokens", "cached_tokens", "states", "snapshot_bytes", "samples"),
}
VARYING_IN_STREAMS = {"content", "text", "delta", "arguments", "origin", "completion_tokens", "output_ids"}
TICKET = {"type": "object", "properties": {"why": {"const": "a"}, "answer": {"$ref": "score.json"}}}
SCORE = {"name": "score.json", "subject": "score", "version": 1}
# What every release's registry has been told.
HISTORY = (
    ("POST", "/subjects/score/versions", {"schema": {"const": 7}}),
    ("POST", "/subjects/ticket/versions", {"schema": TICKET, "references": [SCORE]}),
    ("POST", "/subjects/ticket/versions", {"schema": "é|no", "schemaType": "REGEX"}),
    ("DELETE", "/subjects/ticket/versions/2", None),
    ("PUT", "/subjects/ticket/labels/production", {"version": 1}),
    ("PUT", "/config/ticket", {"compatibility": "BACKWARD"}),
    ("PUT", "/subjects/score/budget", {"max_wide": 0}),
)
UNPROMISED = {"title", "description", "summary"}  # In an OpenAPI document.


def describe_exports():
    found = {}
    for package in map(import_module, ("guiderail", "compiler_service", "shared")):
        for name in package.__all__:
            found |= _describe_object(f"{package.__name__}.{name}", getattr(package, name))
    return found


def _describe_object(name, value):
    if not callable(value):
        return {name: "attribute"}
    if not inspect.isclass(value):
        return {name: _describe_signature(value)}
    found = {name: {"bases": [base.__name__ for base in value.__mro__[1:] if base.__module__ == "builtins"]}}
    members = {
        member for base in value.__mro__ if base.__module__ not in ("builtins", "typing") for member in vars(base)
    }
    members |= getattr(value, "__dataclass_fields__", {}).keys()
    public = {member for member in members if PROTOCOLS.fullmatch(member) or not member.startswith("_")}
    if value.__name__ in NOT_BUILT_BY_USERS:
        public.discard("__init__")
    for member in sorted(public & PUBLIC_MEMBERS.get(value.__name__, public)):
        found |= _describe_object(f"{name}.{member}", getattr(value, member, None))
    return found | ({f"{name}.__new__": _describe_signature(value)} if issubclass(value, tuple) else {})


def _describe_signature(function):
    """Each parameter has the ways in which it can be given, as in `{"position": 0, "keyword": true}`."""
    parameters, required = {}, []
    given = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    for position, one in enumerate(given):
        if stars := {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind):
            parameters[stars] = {}
            continue
        ways = parameters[one.name] = {} if one.kind is one.KEYWORD_ONLY else {"position": position}
        if one.kind is not one.POSITIONAL_ONLY:
            ways["keyword"] = True
        if one.default is one.empty:
            required.append(one.name)
        else:
            ways["default"] = repr(one.default)
    return {"parameters": parameters, "required": required, "async": inspect.iscoroutinefunction(function)}


def commands(group=None, prefix=""):
    """Return each command by its words, such as `schema list`."""
    found = {}
    for name, command in (group or get_command(app)).commands.items():
        found |= commands(command, f"{name} ") if hasattr(command, "commands") else {prefix + name: command}
    return found


def describe_commands():
    found = {}
    for words, command in commands().items():
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        found[words] = {"required": [one.opts[0] for one in command.params if one.required]}
        for one in command.params:
            place = f"argument {arguments.index(one) + 1}" if one in arguments else one.opts[0]
            found[f"{words} {place}"] = _describe_parameter(one)
    return found


def _describe_parameter(one):
    is_option, default, kind = one.param_type_name == "option", one.default, one.type_descriptor.annotation
    choices = list(get_args(kind)) if get_origin(kind) is Literal else None
    if isinstance(default, Path):
        data_home = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
        default = str(default).replace(str(data_home), "$XDG_DATA_HOME")
    described = {
        "type": "str" if choices else (get_args(kind) or [kind])[0].__name__,
        "spellings": is_option and one.opts,
        "negations": is_option and one.secondary_opts,
        "variable": one.envvar,
        "repeatable": one.multiple,
        "enum": choices,
    }
    bounds = {"minimum": one.min, "maximum": one.max, "default": default}
    return {k: v for k, v in described.items() if v} | {k: v for k, v in bounds.items() if v is not None}


def describe_routes(urls):
    """Flatten each service's OpenAPI document to an entry for each route, each body and each field of a body."""
    found = {}
    for service, url in urls.items():
        document = httpx2.get(f"{url}/openapi.json").raise_for_status().json()
        for path, methods in document["paths"].items():
            for method, route in methods.items():
                body = route.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")
                query = {one["name"]: one["schema"]["type"] for one in route["parameters"] if one["in"] == "query"}
                found[f"{service} {method.upper()} {path}"] = {"query": query} | ({"body": _bare(body)} if body else {})
        for name, body in document["components"]["schemas"].items():
            fields = body.pop("properties", {})
            found[f"{service} {name}"] = _bare(body)
            found |= {f"{service} {name}.{field}": _bare(schema) for field, schema in fields.items()}
    return found


def _bare(schema):
    """Return a JSON Schema without its prose, and with bare names as references."""
    if isinstance(schema, dict):
        return {key: _bare(value) for key, value in schema.items() if key not in UNPROMISED}
    if isinstance(schema, list):
        return list(map(_bare, schema))
    return schema.removeprefix("#/components/schemas/") if isinstance(schema, str) else schema


def describe_metrics(url):
    found = {}
    for family in text_string_to_metric_families(httpx2.get(f"{url}/metrics").raise_for_status().text):
        for sample in family.samples:
            if not sample.name.endswith("_created"):  # The library's own.
                entry = found.setdefault(sample.name, {"type": family.type, "labels": {}})
                for label, value in sample.labels.items():
                    entry["labels"][label] = list(dict.fromkeys([*entry["labels"].get(label, ()), value]))
    return found


def replay(exchange, url):
    """Send an exchange's request, and return the exchange with the status and the reply that it gets."""
    method, path = exchange["request"].split()
    response = httpx2.request(method, url + path, json=exchange.get("body"), timeout=200)
    kind = response.headers.get("Content-Type", "").partition(";")[0]
    if kind == "text/event-stream":
        lines = [line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")]
        events = [line if line == "[DONE]" else _promised(json.loads(line), VARYING_IN_STREAMS) for line in lines]
        reply = [event for place, event in enumerate(events) if event not in events[:place]]
    else:
        reply = _promised(response.json()) if kind.endswith("json") else None
    return exchange | {"status": response.status_code, "type": kind, "reply": reply}


def _promised(value, also_varying=frozenset(), key=None):
    """Put its type, such as `"<int>"`, in the place of each value that may vary."""
    if isinstance(value, dict):
        return {name: _promised(inner, also_varying, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_promised(inner, also_varying, key) for inner in value]
    is_name = key in ("id", "version", "inference_url") and isinstance(
        value, str
    )  # As numbers they are the registry's.
    varies = is_name or isinstance(value, float) or key in VARYING or key in also_varying
    return f"<{type(value).__name__}>" if varies and value is not None else value


def run_program(path, urls):
    """Return the lines that a program prints."""
    variables = {"GUIDERAIL_URL": urls["decoder"], "GUIDERAIL_REGISTRY_URL": urls["registry"]}
    return subprocess.check_output([sys.executable, "-P", path], env=os.environ | variables, text=True).splitlines()


@contextmanager
def decoder(folder, model):
    """Serve from `folder/decoder`, and yield the URL."""
    flags = "--model", model, "--served-model-name", "tiny"
    with _service(folder, "decoder", "decode", "--port", *flags) as url:
        yield url


@contextmanager
def compiler(folder, release):
    """Serve a release's registry, and yield the URL once the decoder of `folder` is in step with it."""
    with closing(sqlite3.connect(folder / "registry.db")) as database:
        database.executescript((release / "registry.sqlite.sql").read_text())
    flags = "--database-url", f"sqlite:///{folder}/registry.db", "--compile-workers", 1
    with _service(folder, "registry", "compiler", "--registry-port", *flags) as url:
        _wait_for(lambda: [one["in_step"] for one in httpx2.get(f"{url}/decoders").json()] == [True])
        yield url


@contextmanager
def _service(folder, name, command, port_flag, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = command, port_flag, port, "--data-dir", folder / name, "--link", f"ipc://{folder}/link", *flags
    url, process = f"http://127.0.0.1:{port}", subprocess.Popen([sys.executable, "-Pm", "guiderail", *map(str, words)])
    try:
        _wait_for(lambda: process.poll() is not None or httpx2.get(f"{url}/health").is_success)
        assert process.returncode is None, f"the {name} did not start"
        yield url
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(30)


def _wait_for(condition):
    deadline = time.monotonic() + 200
    while time.monotonic() < deadline:
        with suppress(httpx2.TransportError):
            if condition():
                return
        time.sleep(0.1)
    raise TimeoutError


def read_exchanges(release):
    """Each goes `to` the `decoder` or the `registry`. The first go to the `decoder alone`, before a compiler runs."""
    return [json.loads(line) for line in (release / "exchanges.jsonl").read_text().splitlines()]


def _record_registries(release, folder):
    postgres = os.environ["TEST_POSTGRES_URL"]
    for database_url in (f"sqlite:///{folder}/registry.db", postgres):
        with _service(folder, "registry", "compiler", "--registry-port", "--database-url", database_url) as url:
            for method, path, body in HISTORY:
                httpx2.request(method, url + path, json=body, timeout=200).raise_for_status()
    with closing(sqlite3.connect(folder / "registry.db")) as database:
        _write_lines(release / "registry.sqlite.sql", database.iterdump())
    dump = [Path(os.environ["TEST_POSTGRES_BIN"], "pg_dump"), "--inserts", "--no-owner", postgres]
    lines = subprocess.check_output(dump, text=True).splitlines()
    noise = "--", "\\", "SET transaction_timeout"  # Comments, commands for psql, and what an older server would refuse.
    _write_lines(release / "registry.postgresql.sql", (line for line in lines if line and not line.startswith(noise)))


def _record_decoder_folder(release, folder, model):
    with decoder(folder, model), compiler(folder, release):
        pass
    shutil.rmtree(release / "decoder", ignore_errors=True)
    shutil.copytree(folder / "decoder", release / "decoder")


def _record_surface(release, folder, model):
    described, asked = {"exports": describe_exports(), "commands": describe_commands()}, read_exchanges(release)
    shutil.copytree(release / "decoder", folder / "decoder")
    with decoder(folder, model) as decoder_url:
        exchanges = [replay(one, decoder_url) for one in asked if one["to"] == "decoder alone"]
        with compiler(folder, release) as registry_url:
            urls = {"decoder": decoder_url, "registry": registry_url}
            exchanges += [replay(one, urls[one["to"]]) for one in asked if one["to"] in urls]
            described |= {"routes": describe_routes(urls), "metrics": describe_metrics(decoder_url)}
            for path in sorted(release.glob("programs/*.py")):
                _write_lines(path.with_suffix(".out"), run_program(path, urls))
    _write_lines(release / "exchanges.jsonl", map(json.dumps, exchanges))
    for name, entries in described.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        _write_lines(release / f"{name}.json", ["{", lines, "}"])


def _write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))


def record(release, model):
    print("Recording", Path(guiderail.__file__).parents[1])
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(3)]
        _record_registries(release, folders[0])
        _record_decoder_folder(release, folders[1], model)
        _record_surface(release, folders[2], model)


if __name__ == "__main__":
    record(*map(Path, sys.argv[1:]))
