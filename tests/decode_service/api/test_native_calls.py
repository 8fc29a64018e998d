"""Calls in formats that are not JSON's, on served models with random weights, through OpenAI's SDK."""

from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field
from typer.testing import CliRunner

from guiderail.cli import app
from tests.support.call_templates import HELLO, tokenizer_of
from tests.support.models import save_tiny_model
from tests.support.services import get, serve

pytestmark = pytest.mark.slow


class Light(BaseModel):
    room: str = Field(min_length=2, max_length=5)
    level: Literal["1", "warning"]
    scene: str | None = Field(pattern="^[a-z]{1,4}$")
    lamps: list[bool] = Field(max_length=2)


@pytest.mark.parametrize(
    ("family", "flags", "formats"),
    [
        ("gemma4", "", ("gemma4", "gemma4")),
        ("openai", "", ("openai", "openai_gptoss")),
        (
            "gemma4",
            "--tool-call-parser qwen3_xml --reasoning-parser none --api-server-count 2",
            ("qwen3_coder", "none"),
        ),
    ],
)
def test_the_sdk_parses_calls_whole_and_streamed_and_sends_them_back(tmp_path, family, flags, formats):
    tokenizer = tokenizer_of(family)
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 4096}
    with serve(save_tiny_model(tmp_path, tokenizer=tokenizer, **sizes), tmp_path, *flags.split()) as served:
        assert '"tool_call_parser": "{}", "reasoning_parser": "{}"'.format(*formats) in get(f"{served.url}/model_info")
        completions = served.client.chat.completions
        for seed in range(6):
            extra = {"on_budget": "close_as_stop", "thinking_token_budget": 5}
            fields = {"model": str(tmp_path), "messages": HELLO, "seed": seed, "max_tokens": 400, "extra_body": extra}
            tools = {"tools": [openai.pydantic_function_tool(Light)], "tool_choice": "required"}
            whole = completions.parse(**fields, **tools).choices[0].message
            with completions.stream(**fields, **tools) as stream:
                streamed = stream.get_final_completion().choices[0].message
            for message in (whole, streamed):
                assert {type(call.function.parsed_arguments) for call in message.tool_calls} == {Light}
                assert not message.content
        scored = completions.create(**fields | {"extra_body": extra | {"field_confidence": True}}, **tools).choices[0]
        assert {f"/tool_calls/0/{name}" for name in ("room", "level", "scene")} <= scored.guiderail["confidence"].keys()
        assert sum(scored.guiderail["probabilities"]["/tool_calls/0/level"].values()) == pytest.approx(1)
        asked = [{"type": "predicate", "instructions": "Is it on?"}]
        assert (
            0
            < served.client.decisions.create(model=str(tmp_path), input="On", questions=asked).answers[0].probability
            < 1
        )
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Done"} for call in whole.tool_calls]
        fields["messages"] = [*HELLO, whole, *results]
        assert isinstance(completions.parse(**fields, response_format=Light).choices[0].message.parsed, Light)
    log = served.log.read_text()
    assert log.count(f"the format of tool calls is {formats[0]}") == 1 and "Traceback" not in log


def test_marks_of_reasoning_that_are_not_known_are_refused_before_the_model_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("guiderail_shared.runtime.logs.start_logging", lambda: None)
    result = CliRunner().invoke(app, f"decode nowhere --reasoning-parser granite --port 0 --data-dir {tmp_path}")
    assert result.exit_code and "--reasoning-parser granite is not supported: use qwen3" in result.stderr
