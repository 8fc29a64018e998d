"""The tools and the requests that the tests of the dialects share."""

from typing import Literal

import httpx2
import openai
from pydantic import BaseModel, Field

from tests.support.templates import tokenizer_with

TOKENIZER = tokenizer_with("hermes")
CALL, THINK, UNTHINK, A, BRACE, BREAK, SPACE = (
    TOKENIZER.encode(text)[0] for text in ("<tool_call>", "<think>", "</think>", "a", "{", "\n", " ")
)
HELLO = [{"role": "user", "content": "Hello"}]
SUMS = 'start: item ("+" item)?\nitem: /"[0-9]"/ | "(" start "\\n)"'


class Light(BaseModel):
    room: str = Field(max_length=5)
    level: Literal["warn", "warning"]


def function(name, parameters=None):
    return {"type": "function", "function": {"name": name, **({"parameters": parameters} if parameters else {})}}


def with_item(item):
    return {"properties": {"a": {"$ref": "#/$defs/Item"}}, "required": ["a"], "$defs": {"Item": item}}


LIGHT, NOTE = openai.pydantic_function_tool(Light), function("note", with_item({"type": "string"}))
SUM = {"type": "custom", "custom": {"name": "sum"}}
SUM["custom"]["format"] = {"type": "grammar", "grammar": {"syntax": "lark", "definition": SUMS}}


def chat(served, messages=HELLO, **fields):
    fields = {"seed": 0, "max_tokens": 200, **fields}
    return served.client.chat.completions.create(model="tiny", messages=messages, extra_body=fields).choices[0]


def streamed(served, **fields):
    fields = {"seed": 0, "max_tokens": 200, **fields}
    chunks = served.client.chat.completions.create(model="tiny", messages=HELLO, stream=True, extra_body=fields)
    return [chunk.choices[0] for chunk in chunks]


def post(served, route, **body):
    return httpx2.post(f"{served.url}/{route}", json=body, timeout=60)


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
