"""The client and the DSL, against a served tiny model."""

import json
import subprocess
import sys
import threading
from typing import Literal

import pytest
from pydantic import BaseModel, Field

import guiderail as sgl
from tests.support.models import byte_tokenizer
from tests.support.services import free_port

A = {"logit_bias": {64: 100}}


class Ticket(BaseModel):
    product: str = Field(max_length=6)
    priority: Literal["low", "high"]


@pytest.fixture(autouse=True)
def backend(served):
    sgl.set_default_backend(sgl.RuntimeEndpoint(served.url))


@pytest.fixture
def client(served):
    with sgl.Client(f"{served.url}/v1", registry_url=served.registry_url) as client:
        yield client


def test_the_package_needs_neither_torch_nor_a_service():
    check = "import sys, guiderail; assert not {'torch', 'numpy', 'guiderail_shared', 'pydantic'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_a_registered_model_gives_parsed_objects_and_fields(client):
    version = client.register("support/ticket", Ticket)
    reply = client.generate("Hello", Ticket, registry=version.reference, seed=1)
    assert isinstance(reply.value, Ticket) and reply.details["grammar"]["subject"] == "support/ticket"
    assert client.generate("Hello", Ticket.model_json_schema(), seed=1).value == reply.value.model_dump()
    fields = list(client.stream_fields([{"role": "user", "content": "Hello"}], registry=version.reference, seed=1))
    assert fields == [("/product", reply.value.product, False), ("/priority", reply.value.priority, False)]
    assert [one.is_closed for one in client.stream_fields("Hello", Ticket, max_tokens=36, **A)] == [True, True]
    assert isinstance(client.generate("Hello", Ticket, tail="text", max_tokens=80, **A).value, Ticket)
    assert client.generate("Hello", max_tokens=3, **A).value == "aaa"


async def test_the_async_client_registers_a_grammar_file(served, tmp_path):
    (path := tmp_path / "pin.lark").write_text('start: "PIN " /[0-9]{4}/', encoding="utf-8-sig")
    async with sgl.AsyncClient(served.url, registry_url=served.registry_url) as client:
        version = await client.register("pin", path)
        assert (await client.generate("Hello", registry=version.reference)).text[4:].isdigit()
        assert [field.pointer async for field in client.stream_fields("Hello", Ticket)] == ["/product", "/priority"]
        with pytest.raises(sgl.ApiError, match="nobody"):
            await anext(client.stream_fields("Hello", registry="nobody/1"))


def test_every_failure_is_an_api_error_that_names_its_cause(client):
    for call, status, code, cause in (
        (lambda: client.register("bad", {"type": "text"}), 422, 42201, "#/type"),
        (lambda: client.generate("Hello", registry="nobody/1"), 404, "grammar_not_found", "nobody"),
        (lambda: next(client.stream_fields("Hello", Ticket, max_tokens=2)), 400, "budget_too_small", "fits"),
        (lambda: sgl.Client(f"http://127.0.0.1:{free_port()}").generate("Hello"), None, None, "cannot reach"),
    ):
        with pytest.raises(sgl.ApiError, match=cause) as caught:
            call()
        assert (caught.value.status, caught.value.code) == (status, code)


def test_gen_takes_each_kind_of_constraint(client):
    client.register("one", {"const": [1]})

    @sgl.function
    def program(s):
        s += "Say: " + sgl.gen("regex", regex="[0-9]{2}") + sgl.gen("model", json_schema=Ticket)
        s += sgl.gen("dict", json_schema={"const": 2}) + sgl.gen("text", json_schema='{"const": 3}')
        s += sgl.gen("lark", grammar='start: "x"') + sgl.gen("registered", registry="one/latest")
        s += sgl.gen("choice", choices=["a long option"], max_tokens=1) + sgl.gen("plain", ignore_eos=True)
        return s["dict"]

    state = program.run(max_new_tokens=50)
    assert state["regex"].isdigit() and Ticket.model_validate_json(state["model"])
    assert [state[name] for name in ("text", "lark", "choice")] == ["3", "x", "a long option"]
    assert json.loads(state["registered"]) == [1]
    assert (state.ret_value, state.get_meta_info("plain")["completion_tokens"]) == ("2", 50)
    assert state.text().startswith(f"Say: {state['regex']}{state['model']}23x{state['registered']}a long option")
    with pytest.raises(TypeError, match="max_token"):
        sgl.gen("a", max_token=3)


def test_roles_are_written_in_the_servers_template(served):
    @sgl.function
    def chat(s):
        s += sgl.system("Be brief.")
        with s.user():
            s += "Count to " + sgl.gen("limit", regex="[1-9]")
        s += sgl.assistant("1, " + sgl.gen("count", regex="2"))

    state, tokenizer = chat.run(), byte_tokenizer()
    texts = "Be brief.", f"Count to {state['limit']}", "1, 2"
    assert [tuple(one.values()) for one in state.messages()] == [
        *zip(("system", "user", "assistant"), texts, strict=True)
    ]
    assert state.text() == tokenizer.apply_chat_template(state.messages(), tokenize=False)
    for name, prompt in (
        ("limit", "system: Be brief.<turn>user: Count to "),
        ("count", state.text()[: -len("2<turn>")]),
    ):
        assert state.get_meta_info(name)["prompt_tokens"] == len(tokenizer.encode(prompt))


def test_eight_forks_run_together_and_compute_their_long_prefix_once(served):
    @sgl.function
    def program(s):
        s += "0123456789" * 50
        forks = s.fork(8)
        forks += lambda index: f"{index}:"
        forks[0] += "first"
        for fork in forks:
            fork += sgl.gen("answer", max_tokens=100, ignore_eos=True, temperature=1)
        forks.join()
        return [forks[index]["answer"] for index in range(8)]

    rows, steps = served.metric("computed_tokens_total"), served.metric("steps_total")
    guesses = served.metric("draft_guesses_total")
    state = program.run()
    assert state["answer"] == state.ret_value and len(set(state["answer"])) == 8
    guessed = served.metric("draft_guesses_total") - guesses
    assert served.metric("computed_tokens_total") - rows - guessed <= 500 + 8 * 102 + 5
    assert served.metric("steps_total") - steps < 4 * 100
    assert state.text() == "0123456789" * 50


def test_forks_inherit_values_and_can_be_joined_as_text(served):
    @sgl.function
    def program(s):
        s += "x" + sgl.gen("root", regex="r")
        forks = s.fork(2)
        forks += [sgl.gen("leaf", regex="a"), forks[1]["root"]]
        forks.join("concate_and_append")
        forks += "late"

    assert program.run().text() == "xrar"

    @sgl.function
    def failing(s, **given):
        forks = s.fork(2)
        forks += "x" + sgl.gen(**given)
        forks.join()

    assert failing.run(regex="(", temperature=0).error().status == 400


def test_a_server_error_is_raised_where_its_value_is_read(served):
    @sgl.function
    def program(s, regex, reads=False):
        s += "x" + sgl.gen("before", regex="a") + sgl.gen("value", regex=regex)
        s += s["value"] if reads else ""
        s += sgl.gen("after", regex="z")

    good, *failed = program.run_batch([{"regex": "b"}, ("(",), ("(", True)], progress_bar=True)
    assert (good.text(), good.error()) == ("xabz", None)
    for state in (*failed, program.run("(")):
        assert state["before"] == "a" and state.error().status == 400
        for read in (lambda: state["value"], lambda: state["after"], state.text):  # noqa: B023
            with pytest.raises(sgl.ApiError):
                read()
    with pytest.raises(sgl.ApiError):
        program.run("(", reads=True)
    with pytest.raises(KeyError):
        good["never"]


async def test_a_streamed_program_is_read_while_it_runs(served):
    gate = threading.Event()

    @sgl.function
    def program(s):
        s += "Q: " + sgl.gen("first", regex="[a-z]{30}")
        assert gate.wait(30)
        s += sgl.gen("second", regex="!")

    state = program.run(stream=True)
    pieces = list(state.text_iter("first"))
    assert len(pieces) > 1 and "".join(pieces) == state["first"]
    gate.set()
    assert "".join([piece async for piece in state.text_async_iter()]) == f"Q: {state['first']}!"
