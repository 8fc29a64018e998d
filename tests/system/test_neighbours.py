"""Beside each kind of heavy client, a one-token request is answered within five steps, and memory stays bounded."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from random import Random

import httpx2
import psutil
import pytest

from tests.support.models import SMALL_MODEL, save_tiny_model
from tests.support.services import serve

pytestmark = pytest.mark.slow

MOST_GROWTH = 300e6


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    with serve(SMALL_MODEL, tmp_path_factory.mktemp("small")) as server:
        yield server


@pytest.fixture(scope="module")
def long(tmp_path_factory, tokenizer):
    """The small model's tokenizer with a context of 131,072, on weights that are quick."""
    folder = tmp_path_factory.mktemp("long")
    save_tiny_model(folder, tokenizer=tokenizer, vocab_size=len(tokenizer), max_position_embeddings=1 << 17)
    with serve(folder, folder) as server:
        yield server


@contextmanager
def bounded_memory(served):
    """It watches the API process."""
    children = psutil.Process(served.process.pid).children()
    api = next(child for child in children if "decode" in child.cmdline())
    sizes, done = [api.memory_info().rss], threading.Event()

    def watch():
        while not done.wait(0.01):
            sizes.append(api.memory_info().rss)

    with ThreadPoolExecutor() as pool:
        pool.submit(watch)
        try:
            yield
        finally:
            done.set()
    print(f"the API process grew by {(max(sizes) - sizes[0]) / 1e6:.0f} MB")
    assert max(sizes) - sizes[0] < MOST_GROWTH


@contextmanager
def unread(served, *bodies):
    """Send requests whose replies are never read, and hang up at the end."""
    with ExitStack() as stack:
        for data in (json.dumps(body).encode() for body in bodies):
            connection = stack.enter_context(socket.socket())
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.connect(("127.0.0.1", httpx2.URL(served.url).port))
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
            connection.sendall(head.encode() + data)
        yield
    served.wait(lambda: not served.metric("requests_running") and not served.metric("requests_waiting"))


def post(served, path="v1/completions", **body):
    return httpx2.post(f"{served.url}/{path}", json=body, timeout=200)


def steps_for_one_token(served):
    with httpx2.Client(timeout=200) as client:
        before = served.metric("steps_total")
        client.post(f"{served.url}/v1/completions", json={"prompt": "Hello", "max_tokens": 1}).raise_for_status()
        steps = served.metric("steps_total") - before
    print(f"a one-token request took {steps:.0f} steps")
    return steps


def has_come_to_rest(served):
    """A paused stream resumes until its socket's buffers are full."""
    before = served.metric("steps_total")
    time.sleep(2)
    return 2 < before == served.metric("steps_total")


def test_beside_128_long_prompts(small):
    prompts = [Random(seed).choices(range(100, 40_000), k=2_500) for seed in range(128)]
    with bounded_memory(small), unread(small, {"prompt": prompts, "max_tokens": 1}):
        small.wait(lambda: small.metric("requests_waiting"))
        assert steps_for_one_token(small) <= 5


def test_beside_two_long_requests_that_fill_the_batch(small):
    body = {"prompt": "Once", "n": 32, "max_tokens": 2_000, "ignore_eos": True}
    with bounded_memory(small), unread(small, body, body):
        small.wait(lambda: small.metric("requests_running") == 64)
        assert steps_for_one_token(small) <= 5


def test_beside_streams_that_fill_the_queue_and_are_not_read(small):
    body = {"prompt": "Once", "n": 128, "max_tokens": 2_000, "ignore_eos": True, "stream": True, "logprobs": 20}
    with bounded_memory(small), unread(small, *[body] * 16):
        small.wait(lambda: small.metric("requests_running") + small.metric("requests_waiting") == 2_048)
        assert steps_for_one_token(small) <= 5


def test_streams_that_are_not_read_are_paused_and_give_up_their_room(tiny_model, tmp_path):
    body = {"prompt": "Once", "n": 128, "max_tokens": 500, "ignore_eos": True, "stream": True, "logprobs": 20}
    serving = serve(tiny_model, tmp_path, "--max-num-queued", "256")
    with serving as served, bounded_memory(served), unread(served, body, body):
        served.wait(lambda: served.metric("requests_waiting") == 256 and has_come_to_rest(served))
        assert steps_for_one_token(served) <= 5
        assert post(served, prompt="Once", n=128, max_tokens=1).status_code == 200


@pytest.mark.parametrize(
    ("path", "copies", "body", "cause"),
    [
        ("v1/completions", 1, {"prompt": "ten million " * 850_000}, "context length"),
        ("v1/completions", 6, {"prompt": "two million " * 170_000}, "context length"),
        ("v1/completions", 6, {"prompt": "猫" * 1_000_000}, "context length"),
        ("v1/completions", 1, {"prompt": ["a b " * 60_000] * 128}, "tokens in all"),
        ("v1/completions", 1, {"prompt": [[]] * 3_000_000}, "commas"),
        ("v1/chat/completions", 1, {"messages": [{"role": "user", "content": "a"}] * 100_000}, "10,000"),
        ("v1/responses", 1, {"input": [{"role": "user", "content": "a"}] * 100_000}, "10,000"),
        ("tokenize", 1, {"prompt": "a b " * 1_000_000}, "context length"),
    ],
    ids=range(8),
)
def test_beside_prompts_that_are_far_too_long(long, path, copies, body, cause):
    with bounded_memory(long), ThreadPoolExecutor(copies) as pool:
        refusals = [pool.submit(post, long, path, **body) for _ in range(copies)]
        assert steps_for_one_token(long) <= 5
        for refusal in (one.result() for one in refusals):
            assert refusal.status_code == 400 and cause in refusal.text


def test_a_long_prompt_that_fits_is_tokenized_whole(long, tokenizer):
    text = "Les naïfs 猫 count 1234, and wait.\n" * 8_000
    assert post(long, "tokenize", prompt=text).json()["tokens"] == tokenizer.encode(text)
