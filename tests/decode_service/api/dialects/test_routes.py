"""What holds on every route."""

import json

import httpx2
import pytest

from tests.decode_service.api.dialects.asking import (
    HELLO,
    post,
)

PICTURE = "data:image/png;base64,AAAA"
SEEN = [{"type": "input_image", "image_url": PICTURE}]


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
        ("v1/chat/completions", {"messages": [{"role": "tool", "content": [{"type": "image_url"}]}]}, "'image_url'"),
        ("v1/chat/completions", {"messages": [{**HELLO[0], "images": [PICTURE]}]}, "messages.0.images"),
        ("tokenize", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url'"),
        ("v1/completions", {"prompt": "a", "multi_modal_data": {"image": PICTURE}}, "multi_modal_data"),
        ("v1/responses", {"input": [{"role": "user", "content": SEEN}]}, "'input_image'"),
        ("v1/responses", {"input": [{"type": "function_call_output", "output": SEEN}]}, "'input_image'"),
        ("generate", {"text": "a", "image_data": PICTURE}, "image_data"),
    ],
)
def test_an_image_is_refused_by_name_in_every_dialect(served, route, body, cause):
    response = post(served, route, **body)
    assert response.status_code == 400 and cause in response.text and "only text is" in response.text


def test_the_formats_in_use_are_in_the_log_and_the_models_info(served):
    info = httpx2.get(f"{served.url}/model_info").json()
    assert (info["tool_call_parser"], info["reasoning_parser"]) == ("hermes", "think")
    assert "the format of tool calls is hermes, and of reasoning think" in served.log.read_text()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("v1/chat/completions", {"messages": HELLO, "max_tokens": 1}),
        ("v1/completions", {"prompt": "a", "max_tokens": 1}),
        ("v1/responses", {"input": "a", "max_output_tokens": 1}),
        ("generate", {"text": "a", "sampling_params": {"max_new_tokens": 1}}),
        ("tokenize", {"messages": HELLO}),
        ("tokenize", {"prompt": "a"}),
    ],
)
def test_every_route_names_what_it_ignores_and_refuses_a_stray_constraint(served, route, body):
    assert '"ignored_fields": ["user"]' in json.dumps(post(served, route, **body, model="tiny", user="ann").json())
    refused = post(served, route, **body, nvext={"guided_json": {"type": "object"}})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "nvext.guided_json")
