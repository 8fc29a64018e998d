"""Puts tools, earlier calls and their results into the messages that a template is given."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from decode_service.frontend.request.bodies import Message
from decode_service.frontend.tools.call_format import FALLBACK, CallFormat

Json = dict[str, Any]


def messages_for(call_format: CallFormat, messages: Sequence[Message]) -> list[Json]:
    """Convert messages for the chat template. Without a native format, calls and results are written as text."""
    return list(_native(messages, call_format.joins_calls) if call_format.is_native else _as_text(messages))


def tools_instruction(functions: Sequence[Json]) -> str:
    """Write the instruction that offers tools to a model whose template cannot."""
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    example = f"{FALLBACK.opening}tool_name{FALLBACK.middle}{{...}}{FALLBACK.closing}"
    return f"You can use these tools:\n{listed}\n\nTo use one, write:\n{example}"


def _native(messages: Sequence[Message], joins_calls: bool) -> Iterator[Json]:
    for message in messages:
        fields = message.for_template()
        if message.tool_call_id is not None:
            fields["tool_call_id"] = _short_id(message.tool_call_id)
        calls = [
            {"id": _short_id(one.id), "type": "function", "function": one.as_function()} for one in message.tool_calls
        ]
        if not calls:
            yield fields
        elif joins_calls:
            yield {**fields, "tool_calls": calls}
        else:
            yield from ({**fields, "tool_calls": [call]} for call in calls)


def _as_text(messages: Sequence[Message]) -> Iterator[Json]:
    for are_results, run in groupby(messages, lambda message: message.role in ("tool", "function")):
        if are_results:
            results = (f"<tool_response>\n{message.text}\n</tool_response>" for message in run)
            yield {"role": "user", "content": "\n".join(results)}
            continue
        for message in run:
            calls = [FALLBACK.write([call.as_function() for call in message.tool_calls])] if message.tool_calls else []
            yield {**message.for_template(), "content": "\n".join(filter(None, [message.text, *calls]))}


def _short_id(call_id: str) -> str:
    """Hash a call's id to nine letters and digits, which Mistral's templates insist on."""
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]
