"""The inference API of a served tiny model, through the `openai` SDK with strict validation of replies."""

import http.client
import json
import re

import openai
import pytest

from tests.support.models import END, TURN
from tests.support.schemas import is_valid
from tests.support.services import serve

HELLO = [{"role": "user", "content": "Hello"}]
VERDICT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "why": {"type": "string", "maxLength": 3, "pattern": "^a*$"}},
    "required": ["ok", "why"],
}
A, B = 64, 65  # The tokens of these letters.
SPACED = {"whitespace": "spaced"}  # Random weights have no layout of their own, and spend their budget on blanks.
ENDLESS = {"ignore_eos": True, "max_tokens": 480, "n": 100}


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    with serve(
        tiny_model, tmp_path_factory.mktemp("api"), "--served-model-name", "tiny", "--max-num-seqs", "8"
    ) as server:
        yield server
    assert "Traceback" not in server.log.read_text()


def chat(served, stream=False, **fields):
    return served.client.chat.completions.create(model="tiny", messages=HELLO, stream=stream, extra_body=fields)


def text(served, **fields):
    return chat(served, **fields).choices[0].message.content


def post(served, path, body):
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"))
    connection.request("POST", f"/v1/{path}", body if isinstance(body, bytes) else json.dumps(body))
    return connection


def test_the_model_is_listed(served):
    assert [(model.id, model.max_model_len) for model in served.client.models.list()] == [("tiny", 512)]
    assert served.client.models.retrieve("tiny").id == "tiny"


def test_a_stream_joins_to_the_whole_reply(served):
    fields = {"seed": 1, "n": 3, "max_tokens": 40, "logprobs": True, "top_logprobs": 2, "regex": "[狗-猫é]{4}"}
    whole = chat(served, **fields)
    with served.client.chat.completions.stream(
        model="tiny", messages=HELLO, stream_options={"include_usage": True}, extra_body=fields
    ) as stream:
        joined = stream.get_final_completion()
    assert len({choice.message.content for choice in whole.choices}) == 3
    for ours, theirs in zip(whole.choices, joined.choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (theirs.message.content, "stop")
        assert bytes(byte for entry in theirs.logprobs.content for byte in entry.bytes).decode() == ours.message.content
        assert all(len(entry.top_logprobs) == 2 for entry in ours.logprobs.content)
    assert joined.usage.completion_tokens == whole.usage.completion_tokens
    assert joined.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_completions_take_texts_and_ids_streamed_or_not(served):
    create = served.client.completions.create
    fields = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
    reply = create(prompt=["!", "ab"], n=2, logprobs=1, **fields)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 4 * 16)
    assert [choice.finish_reason for choice in reply.choices] == ["length"] * 4
    assert len(reply.choices[0].logprobs.token_logprobs) == 16
    assert create(prompt=[0], echo=True, **fields).choices[0].text == "!" + reply.choices[1].text
    lenient = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none")  # The SDK's type has no unfinished choice.
    chunks = lenient.completions.create(prompt="ab", stream=True, **fields)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[2].text


def test_a_constrained_completion_is_not_cut_at_sixteen_tokens(served):
    reply = served.client.completions.create(model="tiny", prompt="a", extra_body={"regex": "a{30}"})
    assert reply.choices[0].text == "a" * 30


def test_stops_end_plain_text_but_never_a_constrained_document(served):
    fields = {"temperature": 0, "max_tokens": 30, "logit_bias": dict.fromkeys(range(64, 90), 50)}
    full = text(served, **fields)
    stopped = chat(served, stop=[full[10:13]], **fields).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (full.partition(full[10:13])[0], "stop")
    constant = {"json": {"const": {"step": "HALT now"}}, **SPACED}
    assert text(served, structured_outputs=constant, stop="HALT", stop_token_ids=[1]) == '{"step": "HALT now"}'


@pytest.mark.parametrize("end", [END, TURN])
def test_every_end_token_ends_a_reply_and_only_a_complete_one(served, end):
    assert text(served, logit_bias={end: 100}) == ""
    assert text(served, logit_bias={end: 100}, regex="ab+", ignore_eos=True) == "ab"
    assert chat(served, logit_bias={end: 100}, min_tokens=3).usage.completion_tokens == 4


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": [1, 2]}}}},
            r"\[\s*1\s*,\s*2\s*\]",
        ),
        ({"response_format": {"type": "json_object"}, "logit_bias": {92: 100}}, r"\{\}"),
        ({"structured_outputs": {"json": '{"const": [1, 2]}', "whitespace": "compact", "regex": None}}, r"\[1,2\]"),
        ({"structured_outputs": {"json": {"type": "object", "properties": {"a": False}}}}, r"\{\s*\}"),
        ({"structured_outputs": {"choice": ["a.b", "c|d"]}, "task_kind": "route"}, r"a\.b|c\|d"),
        ({"structured_outputs": {"regex": "[0-9]{3}"}, "unknown": 1}, "[0-9]{3}"),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "7"),
        ({"structured_outputs": {"grammar": 'start: "a" B\nB: /b{2}/'}}, "abb"),
        ({"grammar": 'root ::= "a" [b]{2}'}, "abb"),
        ({"guided_json": {"type": "null"}}, "null"),
        ({"guided_regex": "ab", "regex": "ab"}, "ab"),
        ({"guided_json": {"const": None, "enum": None}}, "null"),
        ({"response_format": {"type": "json_object"}, "json_schema": {"enum": [1, {}]}}, r"\{\s*\}"),
        ({"structural_tag": '{"format": {"type": "const_string", "value": "ab"}}'}, "ab"),
    ],
)
def test_each_way_to_give_a_constraint_is_enforced(served, fields, pattern):
    choice = chat(served, **fields).choices[0]
    assert re.fullmatch(pattern, choice.message.content)
    assert len(choice.guiderail["grammar"]["hash"]) == 64


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": "other"}, 404, "'other'"),
        ({"messages": []}, 400, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "0.type: content of type 'image_url'",
        ),
        ({"messages": [{"role": "user", "name": "x"}]}, 400, "no names here"),
        ({"messages": [{"role": "user", "content": "x" * 600}]}, 400, "context length is 512"),
        ({"messages": [{"role": "user", "content": "x" * 600_000}]}, 400, "context length is 512"),
        ({"max_tokens": 500}, 400, "context length is 512"),
        ({"temperature": -1}, 400, "temperature"),
        ({"logit_bias": {"270": 1}}, 400, "no token 270"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template"),
        ({"structured_outputs": {"json": "{"}}, 400, "not valid JSON"),
        ({"structured_outputs": {"json": {"items": {"type": "text"}}}}, 400, "#/items/type"),
        ({"structured_outputs": {"json": False}}, 400, "unsatisfiable"),
        ({"structured_outputs": {"regex": "("}}, 400, "regex is broken"),
        ({"structured_outputs": {"choice": []}}, 400, "choice"),
        ({"structured_outputs": {"grammar": "start: a"}}, 400, "line 1"),
        ({"response_format": {"type": "text", "schema": {}}}, 400, "has a schema"),
        ({"stop_token_ids": ["a"] * 1_000_000}, 400, "stop_token_ids.0"),
        ({"logit_bias": dict.fromkeys(range(5_000), "a")}, 400, "at most 4096 keys"),
        ({"structured_outputs": {"structural_tag": "{}"}}, 400, "structural_tag.format"),
        ({"extra_body": {"guided_choice": ["Y", "N"]}}, 400, "extra_body.guided_choice"),
        ({"stop": ["a"] * 33}, 400, "stop: List should have at most 32"),
        ({"stop": "a" * 1_001}, 400, "stop: String should have at most 1000"),
        ({"tool_choice": "always"}, 400, "not 'always'"),
        ({"truncate_prompt_tokens": 0}, 400, "truncate_prompt_tokens"),
        ({"guided_json": {"type": "array"}, "response_format": {"type": "json_object"}}, 400, "is no object"),
        ({"structured_outputs": {"registry": "nobody/1"}}, 404, "nobody"),
        ({"structured_outputs": {"json": {"items": {"$ref": "registry:nobody/1"}}}}, 404, "nobody"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, 400, "one constraint"),
        ({"response_format": {"type": "yaml"}}, 400, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, 400, "json_schema"),
        ({"functions": [{"name": "f"}]}, 400, "functions"),
        ({"task_kind": "extract"}, 400, "needs a constraint"),
        ({"regex": "a", "on_budget": "hope"}, 400, "on_budget"),
        ({"regex": "a{9}", "max_tokens": 8}, 400, "takes 9"),
        ({"guided_json": {"type": "array", "minItems": 1_000_000}}, 400, "no valid reply fits"),
        ({"tail": "text"}, 400, "tail needs a constraint"),
        ({"regex": "a", "task_kind": "mixed"}, 400, "only a JSON Schema"),
        ({"guided_json": VERDICT, "task_kind": "route", "relaxed_fields": ["why"]}, 400, "relaxed_fields needs"),
        ({"guided_json": VERDICT, "task_kind": "mixed"}, 400, "needs a tail"),
        ({"guided_json": VERDICT, "relaxed_fields": ["ok"]}, 400, "'ok' stands before the core field 'why'"),
    ],
)
def test_bad_input_is_a_4xx_that_names_its_cause(served, fields, status, cause, stream):
    with pytest.raises(openai.APIStatusError) as caught:
        chat(served, stream, **fields)
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")
    assert cause in caught.value.body["message"]


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "a", "top_p": NaN}', rb'{"prompt": "\ud800"}',
     b'{"prompt": ""}', b'{"prompt": []}', b'{"prompt": [-1]}', b'{"prompt": [1, "a"]}'],
    ids=range(11),
)  # fmt: skip
def test_a_malformed_body_is_a_400(served, body):
    response = post(served, "completions", body).getresponse()
    assert (response.status, set(json.load(response)["error"])) == (400, {"message", "type", "param", "code"})


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_aborts_running_and_waiting_choices(served, stream):
    before = served.metric("computed_tokens_total")
    connection = post(served, "chat/completions", {"messages": HELLO, "stream": stream, **ENDLESS})
    served.wait(lambda: served.metric("requests_waiting"))
    connection.close()
    served.wait(lambda: served.metric("requests_running") + served.metric("requests_waiting") == 0)
    assert served.metric("kv_pool_usage_ratio") == 0
    assert served.metric("computed_tokens_total") - before < 100 * 480 / 2


@pytest.mark.parametrize(("on_budget", "finish"), [(None, "length"), ("close_as_stop", "stop")])
def test_a_reply_that_reaches_its_budget_is_closed_and_says_where(served, on_budget, finish):
    texts = {"type": "array", "items": {"type": "string"}, "minItems": 2}
    schema = {"type": "object", "properties": {"id": {"const": 1}, "a/b": texts, "ok": {"type": "boolean"}}}
    fields = {"guided_json": schema | {"required": list(schema["properties"])}, "logit_bias": {A: 100}}
    reply = chat(served, max_tokens=43, on_budget=on_budget, structured_outputs=SPACED, **fields)
    choice, details = reply.choices[0], reply.choices[0].guiderail
    assert json.loads(choice.message.content) == {"id": 1, "a/b": ["aaaaa", ""], "ok": True}
    assert (choice.finish_reason, details["closed_early"]) == (finish, True)
    assert details["closed_fields"] == ["/a~1b", "/a~1b/0", "/a~1b/1", "/ok"]
    assert details["sampled_tokens"] + details["drafted_tokens"] == 5
    assert details["forced_tokens"] + 5 == reply.usage.completion_tokens == 43
    cut = chat(served, max_tokens=22, on_budget="cut", structured_outputs=SPACED, **fields).choices[0]
    assert (cut.message.content, cut.guiderail["closed_early"]) == ('{"id": 1, "a/b": ["aaa', False)


def test_a_relaxed_tail_is_free_and_lists_what_it_broke(served):
    fields = {"structured_outputs": {"json": VERDICT, **SPACED}, "max_tokens": 40, "logit_bias": {B: 100}}
    strict, relaxed = (chat(served, **fields, relaxed_fields=names).choices[0] for names in (None, ["why"]))
    assert (is_valid(VERDICT, strict.message.content), strict.guiderail["relaxed_violations"]) == (True, [])
    assert re.fullmatch(r'\{"ok": (true|false), "why": "b{9,}"\}', relaxed.message.content)
    assert relaxed.guiderail["relaxed_violations"] == [
        {"field": "/why", "keyword": keyword, "schema": f"#/properties/why/{keyword}"}
        for keyword in ("maxLength", "pattern")
    ]


def test_prose_may_follow_a_structure_and_only_there_does_a_stop_string_count(served):
    fields = {"task_kind": "mixed", "tail": "text", "max_tokens": 9, "logit_bias": {B: 100}, "regex": "ébba*"}
    whole, stopped = (chat(served, **fields, stop=stop).choices[0] for stop in (None, "bb"))
    assert (whole.message.content, whole.finish_reason, whole.guiderail["closed_early"]) == (
        "ébbbbbbb",
        "length",
        False,
    )
    assert (stopped.message.content, stopped.finish_reason) == ("ébb", "stop")
    assert whole.guiderail["structure_end"] == stopped.guiderail["structure_end"] == 3


def test_a_stop_token_for_the_prose_does_not_bend_the_structure(served):
    fields = {"tail": "text", "min_tokens": 3, "max_tokens": 3, "stop_token_ids": [B], "logit_bias": {B: 100}}
    assert text(served, regex="[ab]{3}", **fields) == "bbb"


def test_the_metrics_tell_the_modes_apart(served):
    for fields in ({}, {"guided_json": VERDICT}, {"guided_json": VERDICT}, {"regex": "a", "tail": "text"}):
        chat(served, max_tokens=40, **fields)
    for mode in ("plain", "strict", "relaxed"):
        assert 0 < served.metric("constrained_batch_mix", mode=mode) < 1
        assert served.metric("tail_p95_seconds", mode=mode) > 0
        assert served.metric("time_to_first_token_seconds_count", mode=mode) > 0
    assert served.metric("constrained_batch_mix") == pytest.approx(1)
    assert all(0 < served.metric("grammar_cache_hit_rate", cache=cache) < 1 for cache in ("plan", "state"))
    assert 0.3 < served.metric("masked_vocab_ratio") < 1
    assert served.metric("generation_tokens_total", origin="forced") > 0
