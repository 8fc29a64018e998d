"""The engine inside a user's own program."""

import asyncio
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from typing import Literal

import psutil
import pytest
from pydantic import BaseModel

import guiderail
from tests.support.models import SMALL_MODEL

pytestmark = pytest.mark.slow


class Person(BaseModel):
    name: str
    job: Literal["nurse", "pilot"]


def asked(name, job):
    return f"Write JSON with the name and the job of this person: {name} is a {job}."


def children():
    return set(psutil.Process().children(recursive=True))


@pytest.fixture(scope="module")
def llm():
    before = children()
    with guiderail.LLM(SMALL_MODEL, max_model_len=512, tensor_parallel_size=1, enable_drafts=True) as llm:
        ours = [psutil.Process(), *children() - before]
        assert len(ours) > 1
        assert not [one for process in ours for one in process.net_connections() if one.status == psutil.CONN_LISTEN]
        yield llm
    assert children() <= before
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("Hello")


def test_replies_come_in_the_order_of_their_prompts_with_a_progress_bar(llm, capsys):
    people = [("Maria", "nurse"), ("Tom", "pilot"), ("Alexander", "nurse")]
    prompts = (asked(*people[0]), [{"role": "user", "content": asked(*people[1])}], asked(*people[2]))
    replies = llm.generate(iter(prompts), Person, temperature=0, max_tokens=40, field_confidence=True)
    assert [(reply.value.name, reply.value.job) for reply in replies] == people
    assert all(reply.confidence.keys() == {"/name", "/job"} for reply in replies)
    assert "3/3" in capsys.readouterr().err and llm.generate([]) == []


def test_it_works_where_an_event_loop_is_running_as_in_a_notebook(llm):
    async def cell():
        return llm.generate("Say hello.", max_tokens=3, use_tqdm=False)

    (reply,) = asyncio.run(cell())
    assert 0 < reply.usage["completion_tokens"] <= 3


def test_a_prompt_that_fails_is_named_and_need_not_cost_the_others(llm):
    prompts = ["Hello", "word " * 600, "Bye"]
    with pytest.raises(guiderail.ApiError, match="prompt 1: the model's context length is 512") as refusal:
        llm.generate(prompts, max_tokens=2)
    assert (refusal.value.status, refusal.value.code) == (400, "context_length_exceeded")
    results = llm.generate(prompts, max_tokens=2, return_exceptions=True)
    assert list(map(type, results)) == [guiderail.Reply, guiderail.ApiError, guiderail.Reply]
    with pytest.raises(guiderail.ApiError, match="#/type"):
        llm.generate("Hello", {"type": "text"})
    with pytest.raises(TypeError, match="a list of its own"):
        llm.generate([{"role": "user", "content": "Hello"}])


def test_an_interrupt_ends_a_batch_and_leaves_the_model_usable(llm, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["Count."] * 2000, ignore_eos=True, max_tokens=400)
    assert llm.generate("Hello", max_tokens=2, ignore_eos=True)[0].usage["completion_tokens"] == 2


def test_a_fork_ends_and_leaves_the_model_to_its_parent(llm):
    (fork := multiprocessing.get_context("fork").Process(target=llm.generate, args=["Hello"])).start()
    fork.join(60)
    assert fork.exitcode == 1 and llm.generate("Hello", max_tokens=1)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"max_model_length": 9}, "did you mean --max-model-len"),
        ({"dtype": "float8"}, "--dtype"),
        ({"port": 8000}, "--port is not"),
        ({"hf_overrides": {"layers": 2}}, "sets layers"),
        ({"kv_cache_memory_bytes": 5000, "max_model_len": 500}, "the KV pool holds"),
    ],
)
def test_flags_that_cannot_be_had_raise_and_leave_nothing_running(flags, cause, tiny_model):
    before, threads = children(), threading.enumerate()
    with pytest.raises(ValueError, match=cause):
        guiderail.LLM(tiny_model, **flags)
    assert children() <= before and "guiderail" not in [one.name for one in {*threading.enumerate()} - {*threads}]


def test_the_engine_ends_when_nothing_refers_to_it(tiny_model):
    before = children()
    assert guiderail.LLM(tiny_model).generate("a", {"const": 4})[0].value == 4
    gc.collect()
    assert children() <= before


def test_a_script_imports_no_torch_until_it_starts_one_and_ends_without_closing(tiny_model):
    script = "import sys, guiderail; assert 'torch' not in sys.modules; llm = guiderail.LLM(sys.argv[1]);"
    script += "print(llm.generate('a', {'const': 4}, use_tqdm=False)[0].value)"
    done = subprocess.run([sys.executable, "-c", script, tiny_model], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, "4\n") and "Traceback" not in done.stderr
