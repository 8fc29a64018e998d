"""`/v1/responses`, through the `openai` SDK."""

import json

import openai
import pytest

from tests.decode_service.api.dialects.asking import (
    CALL,
    NOTE,
    A,
    Light,
    post,
)


def test_responses_parse_and_stream_to_the_same_reply(served):
    extra = {"seed": 1, "chat_template_kwargs": {"thinks": True}, "thinking_token_budget": 5, "logit_bias": {A: 9}}
    fields = {"model": "tiny", "input": "Hello", "instructions": "Be brief", "text_format": Light, "extra_body": extra}
    whole = served.client.responses.parse(**fields, top_logprobs=1)
    with served.client.responses.stream(**fields, top_logprobs=1) as stream:
        events, final = list(stream), stream.get_final_response()
    assert isinstance(whole.output_parsed, Light) and final.output_parsed == whole.output_parsed
    assert [item.type for item in whole.output] == [item.type for item in final.output] == ["reasoning", "message"]
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == whole.output_text
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for response in (whole, final):
        assert (
            bytes(byte for one in response.output[1].content[0].logprobs for byte in one.bytes)
            == whole.output_text.encode()
        )
    cut = served.client.responses.create(model="tiny", input="a", max_output_tokens=2, extra_body={"ignore_eos": True})
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )
    with pytest.raises(openai.BadRequestError, match="nothing is stored"):
        served.client.responses.create(model="tiny", input="a", previous_response_id=cut.id)


def test_responses_call_tools_and_take_their_results(served):
    tools = [
        {"type": "function", "name": "light", "parameters": Light.model_json_schema(), "strict": True},
        {"type": "custom", "name": "pin", "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{4}"}},
    ]
    history = [{"role": "user", "content": [{"type": "input_text", "text": "Hello"}]}]
    for tool, key in zip(tools, ("arguments", "input"), strict=True):
        choice = {"type": tool["type"], "name": tool["name"]}
        fields = {"model": "tiny", "input": history, "tools": tools, "tool_choice": choice, "extra_body": {"seed": 0}}
        (call,) = served.client.responses.create(**fields).output
        with served.client.responses.stream(**fields) as stream:
            assert "".join(event.delta for event in stream if event.type.endswith(".delta")) == getattr(call, key)
        history += [call.to_dict(), {"type": f"{call.type}_output", "call_id": call.call_id, "output": "done"}]
    assert Light.model_validate_json(history[1]["arguments"]) and history[3]["input"].isdigit()
    longer, shorter = (
        served.client.responses.create(model="tiny", input=items, max_output_tokens=1).usage.input_tokens
        for items in (history, history[:-1])
    )
    assert longer - shorter == len("tool: done") + 1


def test_text_that_might_start_a_stop_string_still_comes_before_the_call(served):
    bias = {"logit_bias": {A: 100, CALL: 99}, "presence_penalty": 2, "frequency_penalty": 2, "temperature": 0}
    extra = {"stop": ["aZ"], "on_budget": "close_as_stop", **bias}
    tools = [{"type": "function", "name": "note", "parameters": NOTE["function"]["parameters"]}]
    fields = {"model": "tiny", "input": "a", "tools": tools, "max_output_tokens": 90, "top_logprobs": 1}
    whole = served.client.responses.create(**fields, extra_body=extra)
    *_, last = served.client.responses.create(**fields, extra_body=extra, stream=True)
    ours, theirs = (
        (one.output_text, len(one.output[0].content[0].logprobs), one.output[1].arguments)
        for one in (whole, last.response)
    )
    assert ours == theirs and ours[0].endswith("a") and json.loads(ours[2])


def test_a_schema_beside_another_type_of_format_is_honoured_or_refused(served):
    def respond(kind):
        return post(served, "v1/responses", input="a", text={"format": {"type": kind, "schema": {"const": [7]}}})

    *_, message = respond("json_object").json()["output"]  # Now and then, the model thinks first.
    assert json.loads(message["content"][0]["text"]) == [7]
    assert respond("text").status_code == 400


def test_the_functions_of_a_namespace_are_called_under_it(served):
    level = {"properties": {"level": {"const": 3}}, "required": ["level"], "additionalProperties": False}
    members = [{"type": "function", "name": "dim", "parameters": level}]
    members.append({"type": "function", "name": "off", "parameters": {"properties": {}, "required": None}})
    tools = [{"type": "namespace", "name": "home", "description": "Home devices", "tools": members}]
    fields = {"model": "tiny", "tools": tools, "extra_body": {"structured_outputs": {"whitespace": "spaced"}}}
    (call,) = served.client.responses.create(
        **fields, input="a", tool_choice={"type": "function", "name": "dim"}
    ).output
    assert (call.namespace, call.name, call.arguments) == ("home", "dim", '{"level": 3}')
    with pytest.raises(openai.BadRequestError, match=r"tools\.1\.type: tools of type 'file_search'"):
        served.client.responses.create(model="tiny", input="a", tools=[*tools, {"type": "file_search"}])
