"""`guiderail generate`: streams the reply to one prompt."""

import sys
from typing import Annotated

import typer

from guiderail.client import URL, server_root
from guiderail.commands import common
from guiderail.commands.common import CommandError, escape_controls, print_json, reporting_errors, say
from guiderail.commands.fields import overruled_text, with_fields
from guiderail.commands.files import constraint_of, decoded, messages_of
from guiderail.http import Http, Json


@reporting_errors()
def generate(
    prompt: Annotated[str, typer.Argument(help="The user's message, or - for standard input.")],
    schema: common.SchemaFile = None,
    registry: common.Registered = None,
    system: common.System = None,
    max_tokens: common.MaxTokens = None,
    temperature: common.Temperature = 0,
    seed: common.Seed = None,
    field: common.RequestFields = None,
    url: common.Url = URL,
    api_key: common.ApiKey = None,
    as_json: common.AsJson = False,
) -> None:
    """Stream the reply to one prompt."""
    body = {
        "messages": messages_of(_piped() if prompt == "-" else prompt, system),
        "structured_outputs": constraint_of(schema, registry),
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": seed,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    reply: Json = {"text": ""}
    for chunk in Http(api_key, 3600).events(f"{server_root(url)}/v1/chat/completions", with_fields(body, field)):
        for choice in chunk["choices"]:
            reply["text"] += (text := choice["delta"].get("content") or "")
            reply |= {name: choice.get(name) for name in ("finish_reason", "guiderail")}
            if not as_json:
                print(escape_controls(text) if sys.stdout.isatty() else text, end="", flush=True)
        reply["usage"] = chunk.get("usage")
    if as_json:
        return print_json(reply)
    print()
    details = reply["guiderail"] or {}
    if overruled := details.get("overruled_fields"):
        say(f"the schema overruled the model at {overruled_text(overruled)}", stderr=True)
    if reply["finish_reason"] == "length" or details.get("closed_early"):
        closed = ", ".join(details.get("closed_fields", ()))
        say(f"the reply reached its budget{closed and '; these were closed early: '}{closed}", stderr=True)
    return None


def _piped() -> str:
    if not (text := decoded(sys.stdin.buffer.read(), "standard input")):
        raise CommandError("standard input is empty")
    return text
