"""`--api-server-count`: three processes behind one port act as one decoder. The tests share them, until SIGTERM."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.cluster import completion, registered, schema_of
from guiderail.exchanges import subject_url
from tests.support.monitoring import example_queries
from tests.support.schemas import is_valid
from tests.support.services import get, serve

A, B, WRITER = "key-of-alice", "key-of-bob", "key-of-the-writer"
SECONDARY, ENGINE = "decode_service.servers.secondary", "decode_service.processes.rank"


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    flags = "--api-key", A, "--api-key", B, "--register-key", WRITER, "--max-num-queued", "10"
    with serve(tiny_model, tmp_path_factory.mktemp("three"), "--api-server-count", "3", *flags, key=A) as server:
        yield server
    assert "traceback" not in server.log.read_text()


@pytest.fixture
def clients(served):
    with one_for_each_process(served, 3) as opened:
        yield opened


@contextmanager
def one_for_each_process(served, count):
    """Yield clients that each keep one connection. It checks that every API process has one of those."""
    limits = httpx2.Limits(max_connections=1, keepalive_expiry=None)
    opened = [served.client.with_options(http_client=httpx2.Client(limits=limits)) for _ in range(count)]
    for client in opened:
        client.models.list()
    port = httpx2.URL(served.url).port
    for process in running(served, "decode") + running(served, SECONDARY):
        assert any(one.laddr.port == port and one.status == "ESTABLISHED" for one in process.net_connections())
    try:
        yield opened
    finally:
        for client in opened:
            client.close()


def running(served, word):
    return [child for child in psutil.Process(served.process.pid).children(True) if word in child.cmdline()]


@contextmanager
def standing_still(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def complete(client, body, **options):
    return client.completions.create(model=None, prompt="", extra_body=body, **options)


def text_of(stream):
    return "".join(chunk.choices[0].text for chunk in stream)


def change(served, method, path, body):
    httpx2.request(method, served.registry_url + path, json=body, auth=("", WRITER), timeout=100).raise_for_status()


def test_every_process_gives_the_same_reply_and_a_grammar_is_compiled_once(served, clients):
    body, misses = (
        completion(schema_of(1), temperature=0),
        served.metric("grammar_cache_lookups_total", cache="plan", result="miss"),
    )
    texts = {complete(client, body).choices[0].text for client in clients}
    texts |= {text_of(complete(client, body, stream=True)) for client in clients}
    assert len(texts) == 1 and is_valid(schema_of(1), *texts)
    assert served.metric("grammar_cache_lookups_total", cache="plan", result="miss") == misses + 1


def test_requests_at_once_each_get_their_own_reply(clients):
    def ask(client, marks):
        return all(
            is_valid(schema_of(mark), complete(client, completion(schema_of(mark))).choices[0].text) for mark in marks
        )

    with ThreadPoolExecutor() as pool:
        assert all(pool.map(ask, clients, [(2, 3, 4), (3, 4, 2), (4, 2, 3)]))


def test_every_process_reports_the_metrics_of_all(served, clients):
    names = "requests_total", "generation_tokens_total", "request_latency_seconds_count", "prompt_tokens_total"
    before = [served.metric(name) for name in names]
    usages = [complete(client, completion(None, max_tokens=4)).usage for client in clients]
    added = 3, sum(usage.completion_tokens for usage in usages), 3, sum(usage.prompt_tokens for usage in usages)
    for name, was, more in zip(names, before, added, strict=True):
        assert [served.metric(name) for _ in range(3)] == [was + more] * 3  # Three connections, one to each.


def test_a_versions_metrics_are_what_its_replies_report_through_all(served, clients):
    subject, words = 'a "b"\\{c}', {"type": "string", "minLength": 3, "maxLength": 3}
    for longest in (3, 900):
        properties = {"a": words | {"maxLength": longest}, "b": words}
        schema = {"type": "object", "properties": properties, "required": ["a", "b"]}
        change(served, "POST", subject_url("", subject) + "/versions", {"schema": schema})
    for version in (1, 2):
        body = completion(registered(f"{subject}/{version}"), n=2, max_tokens=40, seed=1)
        details = [choice.guiderail for client in clients for choice in complete(client, body).choices]
        expected = {
            "requests_total": 6,
            "request_latency_seconds_count": 6,
            "requests_closed_early_total": sum(one["closed_early"] for one in details),
            "requests_overruled_total": sum(bool(one["overruled_fields"]) for one in details),
            "closed_fields_total": sum(len(one["closed_fields"]) for one in details),
            "overruled_fields_total": sum(len(one["overruled_fields"]) for one in details),
        }
        assert expected["overruled_fields_total" if version == 1 else "closed_fields_total"] > 0
        labels = {"subject": subject, "version": str(version)}
        assert {name: served.metric(f"version_{name}", **labels) for name in expected} == expected
    counted = served.metric("version_requests_total")
    for schema in (None, schema_of(1)):
        complete(clients[0], completion(schema))
    assert served.metric("version_requests_total") == counted


def test_the_alerts_and_the_dashboard_query_only_metrics_and_labels_that_exist(served, clients):
    change(served, "POST", "/subjects/watched/versions", {"schema": schema_of(1)})
    for body in (completion(registered("watched/1")), completion(None, max_tokens=3)):
        complete(clients[0], body)
    families = text_string_to_metric_families(get(f"{served.url}/metrics", A))
    samples = [sample for family in families for sample in family.samples]
    queries = example_queries()
    assert len(queries) > 20
    for query in queries:
        labels = {label for sample in samples if sample.name in dict(query.selectors) for label in sample.labels}
        assert query.selectors and query.labels <= labels | {"instance"}, query  # Prometheus adds that one.
        for name, wanted in query.selectors:
            assert any(sample.name == name and wanted.items() <= sample.labels.items() for sample in samples), query


def test_the_queue_and_its_fair_shares_count_the_requests_of_all(served, clients):
    with standing_still(*running(served, ENGINE)):
        streams = [complete(clients[0], completion(None, n=10, max_tokens=2), stream=True)]
        for client in clients[1:]:
            with pytest.raises(openai.RateLimitError):
                complete(client, completion(None, n=6))
        streams.append(complete(clients[1].with_options(api_key=B), completion(None, n=5, max_tokens=2), stream=True))
        with pytest.raises(openai.RateLimitError):
            complete(clients[2].with_options(api_key=B), completion(None, n=3))
    assert all(map(list, streams))
    assert all(len(complete(client, completion(None, n=10, max_tokens=1)).choices) == 10 for client in clients)


def test_all_share_a_keys_prefix_cache_and_its_flush(served, clients):
    def cached(client):
        usage = complete(client, {"prompt": "a prompt that is long enough to be cached", "max_tokens": 1}).usage
        return usage.prompt_tokens_details.cached_tokens > 10

    for _ in range(2):
        assert [*map(cached, clients)] == [False, True, True]
        clients[1].post(f"{served.url}/flush_cache", cast_to=httpx2.Response)
        clients.reverse()


def test_a_label_moves_for_all_at_once_and_a_refusal_keeps_its_status(served, clients):
    for version, mark in enumerate((5, 6), 1):
        change(served, "POST", "/subjects/t/versions", {"schema": schema_of(mark)})
        change(served, "PUT", "/subjects/t/labels/production", {"version": version})
        for client in clients:
            assert is_valid(schema_of(mark), complete(client, completion(registered("t/production"))).choices[0].text)
    for client in clients:
        with pytest.raises(openai.NotFoundError) as unknown:
            complete(client, completion(registered("unknown/1")))
        with pytest.raises(openai.BadRequestError) as invalid:
            complete(client, completion(None, structured_outputs={"regex": "("}))
        assert (unknown.value.code, invalid.value.code) == ("grammar_not_found", "invalid_grammar")


def test_a_large_body_is_read_by_any(clients):
    body = completion(None, max_tokens=1, user="x" * (1 << 20))
    assert all(complete(client, body).usage.completion_tokens == 1 for client in clients)


def test_a_client_that_hangs_up_on_any_frees_its_room(served, clients):
    for client in clients:
        with standing_still(*running(served, ENGINE)):
            complete(client, completion(None, n=10), stream=True).close()
            served.wait(lambda: is_admitted(served))
    served.wait(lambda: not served.metric("requests_running") + served.metric("requests_waiting"))


def is_admitted(served):
    try:
        complete(served.client, completion(None, n=10), stream=True).close()
    except openai.RateLimitError:
        return False
    return True


def test_a_stopped_secondary_holds_up_only_its_own_connections(served, clients):
    long = completion(None, max_tokens=100, ignore_eos=True, temperature=0)
    with standing_still(*running(served, ENGINE)):
        streams = [complete(client, long, stream=True) for client in clients]
        (stopped := running(served, SECONDARY)[0]).suspend()
    try:
        served.wait(lambda: "does not answer" in served.log.read_text())
        for _ in range(12):  # Each on a new connection. Together they take more steps than its socket holds reports of.
            options = {"headers": {"Authorization": f"Bearer {B}"}, "timeout": 60}
            reply = httpx2.post(f"{served.url}/v1/completions", json=long | {"logprobs": 20}, **options)
            assert reply.json()["usage"]["completion_tokens"] == 100
    finally:
        stopped.resume()
    assert [[*stream][-1].choices[0].finish_reason for stream in streams] == ["length"] * 3
    served.wait(lambda: reaches(served, stopped))


def reaches(served, process):
    """Tell whether a new connection goes to this process."""
    with httpx2.Client() as http:
        own = http.get(f"{served.url}/health").extensions["network_stream"].get_extra_info("client_addr")
        return any(one.raddr == own for one in process.net_connections())


def test_sigterm_lets_the_requests_of_all_finish_and_leaves_no_process(served, clients):
    family = psutil.Process(served.process.pid).children(True)
    with standing_still(*running(served, ENGINE)):
        streams = [complete(client, completion(schema_of(1)), stream=True) for client in clients]
        served.process.terminate()
        served.wait(lambda: served.log.read_text().count("is draining 1 requests") == 3)
        assert [httpx2.get(f"{served.url}/health").status_code for _ in range(3)] == [503] * 3
    assert all(is_valid(schema_of(1), text_of(stream)) for stream in streams)
    assert served.process.wait(60) == 0
    assert not psutil.wait_procs(family, 30)[1]


@pytest.mark.slow
@pytest.mark.parametrize("victim", [SECONDARY, ENGINE, "decode"])
def test_when_one_process_dies_all_end(tiny_model, tmp_path, victim):
    with serve(tiny_model, tmp_path, "--api-server-count", "2") as served, one_for_each_process(served, 2) as clients:
        family, (engine,), (doomed,) = running(served, "-P"), running(served, ENGINE), running(served, victim)
        engine.suspend()
        streams = [complete(client, completion(schema_of(1)), stream=True) for client in clients]
        doomed.kill()
        if victim == SECONDARY:
            served.wait(lambda: "is draining 1 requests" in served.log.read_text())
        if victim != ENGINE:
            engine.resume()
        outcomes = sorted(map(outcome_of, streams))
        assert served.process.wait(60) == 1
    expected = {SECONDARY: ["cut", "valid"], ENGINE: ["failed"] * 2, "decode": ["cut"] * 2}
    assert outcomes == expected[victim]
    assert {SECONDARY: "API process 1 has ended", ENGINE: "the engine has ended"}.get(
        victim, "by signal"
    ) in served.log.read_text()
    assert all(one.status() == psutil.STATUS_ZOMBIE for one in psutil.wait_procs(family, 10)[1])


@pytest.mark.slow
def test_a_failure_that_only_the_first_process_hears_of_fails_the_requests_of_all(tiny_model, tmp_path):
    flags = "--api-server-count", "2", "--tensor-parallel-size", "2"
    with serve(tiny_model, tmp_path, *flags) as served, one_for_each_process(served, 2) as clients:
        first, second = sorted(running(served, ENGINE), key=lambda rank: (rank.create_time(), rank.pid))
        first.suspend()  # The secondary's socket to it stays open.
        streams = [complete(client, completion(schema_of(1)), stream=True) for client in clients]
        second.kill()
        for stream in streams:
            with pytest.raises(openai.APIError, match="the engine has ended"):
                text_of(stream)
        assert served.process.wait(60) == 1
    assert "rank 1 of the engine has ended" in served.log.read_text()


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_secondary_that_stays_stuck_is_killed_and_the_decoder_ends(tiny_model, tmp_path):
    with serve(tiny_model, tmp_path, "--api-server-count", "2") as served:
        (stuck,) = running(served, SECONDARY)
        stuck.suspend()
        assert served.process.wait(200) == 1
    assert "API process 1 has not answered for 60 seconds" in served.log.read_text()
    assert not stuck.is_running()


def outcome_of(stream):
    try:
        return "valid" if is_valid(schema_of(1), text_of(stream)) else "invalid"
    except (httpx2.TransportError, openai.APIConnectionError):
        return "cut"
    except openai.APIError:
        return "failed"
