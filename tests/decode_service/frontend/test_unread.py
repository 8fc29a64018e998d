"""A field that the server does not read is refused if it asks for a constraint, and otherwise named."""

from functools import cache

import pytest

from decode_service.api.dialects.chat import Chat
from decode_service.api.dialects.responses import Responses
from decode_service.api.dialects.sglang import Generate
from decode_service.api.errors import as_http_error
from decode_service.frontend.constraints.stated import constraint_of
from decode_service.frontend.errors import RequestError
from decode_service.frontend.prompts.tokenizer import PromptTokenizer
from decode_service.frontend.request.bodies import Body
from decode_service.frontend.served_model import ServedModel
from guiderail_shared.grammar.source import CompileOptions, Source
from shared import Vocabulary
from tests.support.models import byte_tokenizer

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
REQUIRED = {Chat: {"messages": [{"role": "user", "content": "a"}]}, Responses: {"input": "a"}, Generate: {"text": "a"}}


@cache
def served_model():
    prompt_tokenizer = PromptTokenizer(tokenizer := byte_tokenizer(), Vocabulary.from_tokenizer(tokenizer), 512)
    return ServedModel("tiny", None, prompt_tokenizer, None, None, None, None)


def ignored(dialect, fields):
    return list(dialect(served_model(), REQUIRED[dialect] | fields).requests[0].ignored)


def refused(dialect, fields):
    with pytest.raises(RequestError) as caught:
        ignored(dialect, fields)
    assert as_http_error(caught.value, None).status == 400 and caught.value.param in str(caught.value)
    return caught.value.param


def nested(path, value):
    for step in reversed(path.split(".")):
        value = [value] if step == "0" else {step: value}
    return value


@pytest.mark.parametrize("dialect", REQUIRED)
@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("format", SCHEMA),
        ("format", "json"),
        ("extra_body.guided_choice", ["Y", "N"]),
        ("structured_output", {"choice": ["a"]}),
        ("guided_choices", ["a"]),
        ("guidedRegex", "a+"),
        ("gramar", "x"),
        ("guided_decoding", {"regex": "a"}),
        ("nvext.guided_json", SCHEMA),
        ("generationConfig.responseMimeType", "application/json"),
        ("output_config.format", {"type": "json_object"}),
        ("response_fromat.type", "json_object"),
        ("json_mode", True),
        ("json_mode", 1),
        ("choices", ["a", "b"]),
        ("allowList", ["a", "b"]),
        ("allowed_token_ids", [1, 2]),
        ("bad_words", ["a"]),
        ("logits_processors", ["a.B"]),
        ("metadata_of_mine.0.deep.shape", SCHEMA),
        ("shape", '{"type": "array", "items": {}}'),
        ("rules", 'root ::= "a"'),
        ("rules", 'start: "a"'),
        ("match", r"\d{3}-\d{4}"),
        ("use", "registry:ticket/3"),
        ("stream_options.schema", SCHEMA),
    ],
)
def test_a_constraint_under_another_name_is_refused_at_its_path(dialect, path, value):
    assert refused(dialect, nested(path, value)) == path


@pytest.mark.parametrize(
    ("dialect", "path", "fields"),
    [
        (Chat, "text.format", {"text": {"format": {"type": "json_object"}}}),
        (Chat, "sampling_params.json_schema", {"sampling_params": {"json_schema": "{}"}}),
        (Chat, "response_format.value", {"response_format": {"type": "json_object", "value": {"a": "int"}}}),
        (Chat, "chat_template_kwargs.shape", {"chat_template_kwargs": {"shape": SCHEMA}}),
        (Chat, "extra_body.guided_choice", {"extra_body": '{"guided_choice": ["a"]}'}),
        (Chat, "messages.0.shape", {"messages": [{"role": "user", "shape": SCHEMA}]}),
        (Chat, "tools.0.function.input_schema", {"tools": [{"function": {"name": "a", "input_schema": SCHEMA}}]}),
        (Chat, "tools.0.parameters", {"tools": [{"function": {"name": "a"}, "parameters": SCHEMA}]}),
        (Responses, "tools.0.paramters", {"tools": [{"type": "function", "name": "a", "paramters": SCHEMA}]}),
        (Responses, "tools.0", {"tools": [{"type": "custom", "name": "a", "parameters": SCHEMA}]}),
        (Responses, "text.format.value", {"text": {"format": {"type": "json_object", "value": SCHEMA}}}),
        (Responses, "text.format.schema", {"text": {"format": {"type": "json_schema"}}}),
        (Responses, "text.schema", {"text": {"schema": SCHEMA}}),
        (Generate, "sampling_params.choices", {"sampling_params": {"choices": ["a"]}}),
        (Generate, "sampling_params.1.tools", {"text": ["a", "b"], "sampling_params": [{}, {"tools": [{}]}]}),
    ],
)
def test_a_constraint_in_the_wrong_place_is_refused_there(dialect, path, fields):
    assert refused(dialect, fields) == path


@pytest.mark.parametrize("dialect", REQUIRED)
def test_what_clients_and_routers_add_is_named_and_served(dialect):
    fields = {
        "user": "ann",
        "store": False,
        "service_tier": "auto",
        "prompt_cache_options": {"mode": "implicit"},
        "prediction": {"type": "content", "content": '{"type": "object"}'},
        "audio": {"format": "wav"},
        "client_metadata": {"schema": "ticket", "format": "json"},
        "trace": [{"type": "string", "value": "a"}],
        "session_params": {"session_id": "a-1"},
        "separate_reasoning": True,
        "no_stop_trim": False,
        "guided_decoding_backend": "xgrammar",
        "guidance_scale": 1.5,
        "bad_words": [],
        "format": "",
        "extra_body": {"top_k": 1},
        "context": list(range(60_000)),
    }
    assert ignored(dialect, fields | {"absent": None}) == list(fields)
    assert ignored(dialect, {"temperature": 0, "guided_regex": "a"}) == []


def test_an_earlier_reply_may_hold_anything_and_a_repeated_field_is_named_once():
    said = {"role": "assistant", "content": "{}", "parsed": SCHEMA, "name": "read by the template"}
    tool = {"function": {"name": "a", "strict": True, "output_schema": SCHEMA}}
    form = {"type": "json_schema", "json_schema": {"name": "a", "strict": True, "description": "A.", "schema": SCHEMA}}
    assert set(ignored(Chat, {"messages": [said] * 3, "tools": [tool], "response_format": form})) == {
        "messages.0.parsed",
        "tools.0.function.output_schema",
        "response_format.json_schema.description",
    }
    said = {"role": "assistant", "content": [{"type": "output_text", "text": "{}", "parsed": SCHEMA}]}
    assert ignored(Responses, {"input": [said]}) == ["input.0.content.0.parsed"]


def test_a_field_of_another_route_or_template_is_named():
    assert ignored(Responses, {"prompt_logprobs": 1}) == ["prompt_logprobs"]
    assert ignored(Generate, {"echo": True, "sampling_params": {"logprobs": 1}}) == ["echo", "sampling_params.logprobs"]
    fields = {"chat_template_kwargs": {"tone": "dry"}, "documents": [{"text": "a"}], "reasoning_effort": "low"}
    assert ignored(Chat, fields) == ["chat_template_kwargs.tone", "documents", "reasoning_effort"]


def test_the_search_and_the_list_are_bounded():
    assert refused(Chat, {"junk": [[]] * 60_000}) == "junk"
    assert len(ignored(Chat, {f"field{number}": 1 for number in range(1_000)})) == 100


@pytest.mark.parametrize("beside", [{}, {"response_format": {"type": "json_object"}}])
@pytest.mark.parametrize(
    ("key", "wrapper"),
    [
        ("schema", {"name": "a", "strict": True, "schema": SCHEMA}),
        ("json_schema", {"json_schema": {"schema": SCHEMA}}),
        ("parameters", {"description": "A.", "parameters": SCHEMA}),
        ("age", '{"age": {"type": "integer"}}'),
    ],
)
def test_a_wrapper_that_would_allow_any_json_is_refused(key, wrapper, beside):
    with pytest.raises(RequestError, match=f"guided_json has no keyword.*'{key}'") as caught:
        constraint_of(Body.of({"guided_json": wrapper} | beside), CompileOptions())
    assert caught.value.code == "invalid_grammar"


@pytest.mark.parametrize("schema", [{}, {"default": SCHEMA}, {"not": SCHEMA}, {"required": ["a"], "x-old": SCHEMA}])
def test_a_schema_that_only_resembles_a_wrapper_is_kept(schema):
    assert constraint_of(Body.of({"guided_json": schema}), CompileOptions()).grammar == Source.of_schema(schema)
