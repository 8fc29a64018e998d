"""`guiderail serve` with keys, as an operator runs it. The tests share one server, which the last of them stops."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import reduce

import httpx2
import openai
import psutil
import pytest

from benchmarks.cluster import completion, registered, schema_of
from tests.support.schemas import is_valid
from tests.support.services import serve

A, B, WRITER, PROMPT = "key-of-alice", "key-of-bob", "key-of-the-writer", "a private prompt, long enough to be cached"


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    flags = "--api-key", A, "--api-key", B, "--register-key", WRITER, "--max-num-queued", "10"
    with serve(tiny_model, tmp_path_factory.mktemp("keys"), *flags, key=A) as server:
        yield server


def complete(served, body, key=A, **headers):
    headers = {"Authorization": f"Bearer {key}", **headers}
    return httpx2.post(f"{served.url}/v1/completions", json=body, headers=headers, timeout=100)


def change(served, method, path, body=None):
    httpx2.request(method, served.registry_url + path, json=body, auth=("", WRITER), timeout=100).raise_for_status()


def open_stream(served, body, key=A):
    client = openai.OpenAI(base_url=f"{served.url}/v1", api_key=key, max_retries=0)
    return client.completions.create(model=None, prompt="", stream=True, extra_body=body)


@contextmanager
def held(served, bodies):
    """Streams that have been admitted, and whose engine stands still until the block ends."""
    children = psutil.Process(served.process.pid).children(True)
    engine = next(child for child in children if "decode_service.processes.rank" in child.cmdline())
    engine.suspend()
    try:
        yield [open_stream(served, body) for body in bodies]
    finally:
        engine.resume()


def text_of(stream):
    return "".join(chunk.choices[0].text for chunk in stream)


def test_a_key_is_needed_and_the_prefix_cache_is_separate_for_each(served):
    body = {"prompt": PROMPT, "max_tokens": 1, "cache_salt": "same"}
    cached = [
        complete(served, body, key).json()["usage"]["prompt_tokens_details"]["cached_tokens"] for key in (A, A, B)
    ]
    assert cached[0] == cached[2] == 0 < cached[1]
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="wrong").models.list()


def test_the_registrys_pages_may_call_the_decoder_and_no_others(served):
    info = httpx2.get(f"{served.registry_url}/info", auth=("", A)).json()
    asking = {"Origin": served.registry_url, "Access-Control-Request-Method": "POST"}
    assert httpx2.options(f"{info['inference_url']}/v1/completions", headers=asking).is_success
    reply = complete(served, completion(None, stream=True, max_tokens=1), Origin=served.registry_url)
    assert reply.headers["Access-Control-Allow-Origin"] == served.registry_url
    assert complete(served, completion(None), Origin="https://other.example").status_code == 403


def test_limits_on_the_body_the_queue_and_n_have_their_statuses(served):
    assert complete(served, {"prompt": "a" * (33 << 20)}).status_code == 413
    assert complete(served, completion(None, n=11)).status_code == 400
    with held(served, [completion(None, n=10, max_tokens=2)]) as (stream,):
        full = complete(served, completion(None, n=6))
        others = [open_stream(served, completion(None, n=n, max_tokens=1), key) for n, key in ((1, A), (5, B))]
    assert (full.status_code, full.headers["Retry-After"]) == (429, "1")
    assert all(map(list, [stream, *others])) and complete(served, completion(None, max_tokens=1)).status_code == 200


def test_a_request_in_flight_keeps_its_version_through_a_rollout_and_a_delete(served):
    for mark in (1, 2):
        change(served, "POST", "/subjects/t/versions", {"schema": schema_of(mark)})
    change(served, "PUT", "/subjects/t/labels/production", {"version": 1})
    with held(served, [body := completion(registered("t/production"))]) as (stream,):
        change(served, "PUT", "/subjects/t/labels/production", {"version": 2})
        change(served, "DELETE", "/subjects/t/versions/1")
        change(served, "DELETE", "/subjects/t/versions/1?permanent=true")
    assert is_valid(schema_of(1), text_of(stream))
    assert is_valid(schema_of(2), complete(served, body).json()["choices"][0]["text"])


def test_a_monstrous_grammar_is_refused_by_name_beside_ordinary_streams(served):
    deep = reduce(lambda inner, n: {"oneOf": [inner, {"const": n}]}, range(25), {"type": "null"})
    monsters = [{"json": deep}, {"lark": f'start: {"(" * 5000}"a"{")" * 5000}'}]
    bodies = [completion(schema_of(3), stream=True, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(10) as pool:
        refusals = pool.map(lambda monster: complete(served, completion(None, structured_outputs=monster)), monsters)
        streams = pool.map(lambda body: open_stream(served, body), bodies)
        assert all(is_valid(schema_of(3), text_of(stream)) for stream in streams)
        assert all(reply.status_code == 400 and "past the limit" in reply.text for reply in refusals)


def test_logs_are_json_with_request_ids_and_hold_no_prompt_or_key(served):
    assert complete(served, {"prompt": PROMPT}, **{"X-Request-Id": "mine-1"}).headers["X-Request-Id"] == "mine-1"
    given = complete(served, {"prompt": PROMPT, "n": PROMPT}, B).headers["X-Request-Id"]
    with socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2]))) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nAuthorization Bearer {A}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    served.wait(lambda: given in served.log.read_text())
    log = served.log.read_text()
    lines = {line.get("request_id"): line for line in map(json.loads, log.splitlines())}
    assert [(lines[name]["status"], lines[name]["caller"]) for name in ("mine-1", given)] == [
        (200, "api-key-1"),
        (400, "api-key-2"),
    ]
    assert not any(secret in log for secret in (A, B, WRITER, "private"))


def test_sigterm_lets_requests_finish_and_turns_new_ones_away(served):
    with held(served, [completion(schema_of(4))]) as (stream,):
        served.process.terminate()
        served.wait(lambda: httpx2.get(f"{served.url}/health").status_code == 503)
        assert complete(served, completion(None)).status_code == 503
        assert httpx2.get(f"{served.registry_url}/health").status_code == 200
    assert is_valid(schema_of(4), text_of(stream))
    assert served.process.wait(30) == 0
