"""The compose files' services as plain processes, installed by the Dockerfile's steps. The router is the real one."""

import itertools
import json
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

import httpx2
import pytest

from benchmarks.cluster import completion, registered, schema_of
from tests.support.containers import Containers, Images, compose, stages
from tests.support.databases import database, provided
from tests.support.schemas import is_valid

pytestmark = pytest.mark.timeout(900)
KEYS = {"GUIDERAIL_API_KEY": "reader", "GUIDERAIL_REGISTER_KEY": "writer", "GUIDERAIL_LINK_KEY": "a secret of the link"}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    provided("TEST_COMPOSE")
    return Images(tmp_path_factory.mktemp("images"))


@contextmanager
def up(images, services, folder):
    with database("postgresql", folder) as url, ExitStack() as stack:
        containers, programs = Containers(images, services, folder, url), {}
        ours = [name for name in services if "build" in services[name]]
        for names in ([name for name in ours if name != "router"], [name for name in ours if name == "router"]):
            programs |= {name: stack.enter_context(containers.start(name)) for name in names}
            for name in names:
                programs[name].wait_for(lambda name=name: containers.is_healthy(name), 600)
        yield containers, programs


@pytest.mark.parametrize("variants", [(), (".gpu",), (".fleet",)])
def test_every_service_is_checked_is_not_root_and_publishes_on_loopback_only(variants):
    for name, service in compose(*variants, **KEYS).items():
        user = stages()[service["build"]["target"]].all("USER")[-1] if "build" in service else service["user"]
        assert user != "root" and service["healthcheck"]["test"] and service["restart"]
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        assert name == "router" or service["volumes"]


def test_the_gpu_variant_asks_for_gpus_and_the_fleet_for_keys():
    decoder = compose(".gpu")["decode"]
    assert decoder["deploy"]["resources"]["reservations"]["devices"][0]["driver"] == "nvidia"
    assert decoder["build"]["target"] == "decode-gpu"
    with pytest.raises(subprocess.CalledProcessError):
        compose(".fleet")


def test_compose_up_serves_with_no_settings_and_the_compiler_has_no_torch(images, tiny_model, tmp_path):
    with up(images, compose(GUIDERAIL_MODEL=str(tiny_model)), tmp_path) as (containers, programs):
        registry, url = containers.url("compiler", 8081), f"{containers.url('decode', 8000)}/v1/completions"
        httpx2.post(f"{registry}/subjects/t/versions", json={"schema": schema_of(1)}).raise_for_status()
        reply = httpx2.post(
            url, json=completion(registered("t/1")), headers={"Origin": "http://localhost:8081"}, timeout=200
        )
        assert is_valid(schema_of(1), reply.json()["choices"][0]["text"])
        assert reply.headers["Access-Control-Allow-Origin"] == "http://localhost:8081"
        for program in programs.values():
            program.process.terminate()
            assert program.process.wait(30) == 0
    assert b"torch" not in subprocess.check_output([images.programs("compiler") / "pip", "freeze"])


@pytest.fixture(scope="module")
def fleet(images, tiny_model, tmp_path_factory):
    services = compose(".fleet", GUIDERAIL_MODEL=str(tiny_model), **KEYS)
    with up(images, services, tmp_path_factory.mktemp("fleet")) as running:
        yield running


@pytest.fixture
def call(fleet, tiny_model):
    def call(service, path, body=None, key="reader"):
        url = fleet[0].url(service, 8081 if service.startswith("compiler") else 8000) + path
        body = {"model": str(tiny_model), **body} if path.startswith("/v1") else body
        headers = {"Authorization": f"Bearer {key}"}
        return httpx2.request("POST" if body else "GET", url, json=body, headers=headers, timeout=200)

    return call


def test_a_version_registered_through_either_compiler_reaches_both_decoders(fleet, call):
    for number, compiler in enumerate(("compiler", "compiler-2"), 1):
        assert (
            call(compiler, "/subjects/t/versions", {"schema": schema_of(number)}, "writer").json()["version"] == number
        )

        def both_hold(path=f"/subjects/t/versions/{number}/decoders"):
            return [one["holds"] for one in call("compiler", path).json()] == [True, True]

        fleet[1][compiler].wait_for(both_hold, 60)
        for service in ("decode", "decode-2", "router"):
            reply = call(service, "/v1/completions", completion(registered("t/latest"))).json()
            assert is_valid(schema_of(number), reply["choices"][0]["text"])
    assert call("router", "/v1/completions", completion(None), "wrong").status_code == 401


@pytest.mark.parametrize("route", ["chat/completions", "completions"])
@pytest.mark.parametrize("stream", [False, True])
def test_every_extension_field_survives_the_router_both_ways(call, route, stream):
    """Each field changes what a decoder replies, and the reply through the router is that same one."""
    schema = {
        "properties": {"a": {"enum": [1, 2]}, "b": {"type": "string", "pattern": "^x$"}},
        "required": ["a", "b"],
    }
    schema |= {"type": "object"}
    call("compiler", "/subjects/fields/versions", {"schema": schema}, "writer").raise_for_status()
    base = {"structured_outputs": {"json": schema}, "temperature": 0, "max_tokens": 30, "stream": stream}
    base |= {"prompt": "a"} if route == "completions" else {"messages": [{"role": "user", "content": "a"}]}
    base |= {"stream_options": {"include_usage": True}} if stream else {}
    long = {"structured_outputs": {"regex": "[^!]{5,200}!"}, "max_tokens": 7}
    variations = [
        {},
        {"structured_outputs": {"registry": "fields/1"}},
        {
            "structured_outputs": {
                "json": schema,
                "whitespace": "compact",
                "key_order": "any",
                "extra_keys": "allow",
            }
        },
        {"structured_outputs": {"choice": ["yes"]}},
        {"structured_outputs": {"lark": 'start: "lark"'}},
        {"structured_outputs": {"gbnf": 'root ::= "gbnf"'}},
        {"structured_outputs": {"grammar": 'start: "either"'}},
        {"task_kind": "chat"},
        {"relaxed_fields": ["b"]},
        {"tail": "text"},
        {"schema_in_prompt": True},
        *(long | {"on_budget": way} for way in ("cut", "close_as_stop")),
    ]

    def outcome(service, fields):
        reply = call(service, f"/v1/{route}", base | fields)
        if reply.status_code != 200:
            return reply.status_code, reply.json()["error"]["param"]
        lines = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")] or [reply.text]
        parts = list(map(json.loads, lines))
        choices = [choice for part in parts for choice in part["choices"]]
        texts = (one.get("text") or one.get("message", one.get("delta", {})).get("content") or "" for one in choices)
        details = choices[-1]["guiderail"]
        details = {name: value for name, value in details.items() if "tokens" not in name}  # Drafts adapt.
        return "".join(texts), choices[-1]["finish_reason"], details, parts[-1]["usage"]["prompt_tokens"]

    direct = [outcome("decode", fields) for fields in variations]
    assert [one for one, other in itertools.combinations(direct, 2) if one == other] == []
    assert [outcome("router", fields) for fields in variations] == direct


def test_a_killed_decoder_is_routed_around_and_taken_back(fleet, call):
    containers, programs = fleet

    def served_by(prompt):
        logs = {name: programs[name].log for name in ("decode", "decode-2")}
        before = {name: log.read_text().count("/v1/completions 200") for name, log in logs.items()}
        reply = call("router", "/v1/completions", completion(schema_of(1), prompt=prompt))
        assert is_valid(schema_of(1), reply.json()["choices"][0]["text"])
        return {name for name, log in logs.items() if log.read_text().count("/v1/completions 200") > before[name]}

    prompt = "a prefix that draws the router to one decoder"
    (favourite,) = served_by(prompt)
    programs[favourite].kill()
    assert all(favourite not in served_by(prompt) for _ in range(8))
    programs[favourite].start()
    programs[favourite].wait_for(lambda: containers.is_healthy(favourite))
    programs[favourite].wait_for(lambda: favourite in served_by(uuid.uuid4().hex), 120)
