"""Puts tools, earlier calls and their results into the messages that a template is given.

Whatever the template cannot write in the format that is in use goes into the messages as text.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from itertools import count, groupby
from typing import Any

from decode_service.frontend.request.bodies import Message
from decode_service.frontend.tools.call_format import FALLBACK, CallFormat
from decode_service.frontend.tools.spellings import usual

Json = dict[str, Any]


def messages_for(call_format: CallFormat, messages: Sequence[Message]) -> list[Json]:
    """Convert messages for the chat template."""
    converted, ids = list[Json](), _CallIds(call_format.call_id)
    # Some templates of these formats drop or refuse a result that follows no call.
    takes_result = takes_any = not (call_format.syntax or call_format.channels)
    for are_results, group in groupby(messages, lambda message: message.role in ("tool", "function")):
        run = list(group)
        if not are_results:
            converted += (one for message in run for one in _with_calls(call_format, message, ids))
            takes_result = takes_any or bool(run[-1].tool_calls)
        elif call_format.template.writes_results and takes_result:
            converted += (_result(message, ids) for message in run)
        else:
            results = (f"<tool_response>\n{message.text}\n</tool_response>" for message in run)
            converted.append({"role": "user", "content": "\n".join(results)})
    return _in_channels(converted) if call_format.channels else converted


def tools_instruction(call_format: CallFormat, functions: Sequence[Json]) -> str:
    """Write the instruction that offers tools to a model whose template cannot."""
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    if call_format.syntax:
        example = call_format.write([{"name": "tool_name", "arguments": {"key": "value"}}])
    else:
        example = usual(f"{call_format.openings[0]}tool_name{call_format.middles[0]}{{...}}{call_format.closings[0]}")
    return f"You can use these tools:\n{listed}\n\nTo use one, write:\n{example}"


def schemas_instruction(functions: Sequence[Json]) -> str:
    """Write out each schema that has a `$ref`, for a template that does not show where one leads."""
    schemas = ((function["name"], json.dumps(function["parameters"], ensure_ascii=False)) for function in functions)
    return "\n".join(
        f"The full schema of the arguments of {name}: {text}" for name, text in schemas if '"$ref"' in text
    )


class _CallIds:
    """Replaces the client's ids of calls with those that the model expects."""

    def __init__(self, form: str) -> None:
        self._form, self._numbers, self._latest = form, count(), dict[str, str]()

    def of_call(self, call_id: str, name: str) -> str:
        if self._form:
            self._latest[call_id] = self._form.format(name=name, number=next(self._numbers))
        return self.of_result(call_id)

    def of_result(self, call_id: str) -> str:
        """Return the id of the call that a result answers. Mistral's templates insist on nine letters and digits."""
        return self._latest.get(call_id) or hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def _with_calls(call_format: CallFormat, message: Message, ids: _CallIds) -> Iterator[Json]:
    fields, functions = message.for_template(), [call.as_function() for call in message.tool_calls]
    for function in functions if call_format.syntax else ():
        if not isinstance(arguments := function["arguments"], dict):  # Such as those of a call that was cut.
            function["arguments"] = {} if arguments is None else {"arguments": arguments}
    calls = [
        {"id": ids.of_call(call.id, function["name"]), "type": "function", "function": function}
        for call, function in zip(message.tool_calls, functions, strict=True)
    ]
    if not calls:
        yield fields
    elif not call_format.template.writes_calls:
        between = "\n" if call_format.marker in ("", FALLBACK.marker) else call_format.prefix
        yield {**fields, "content": between.join(filter(None, [message.text, call_format.write(functions)]))}
    elif call_format.template.joins_calls:
        yield {**fields, "tool_calls": calls}
    else:
        yield {**fields, "tool_calls": calls[:1]}
        yield from ({"role": message.role, "content": "", "tool_calls": [call]} for call in calls[1:])


def _result(message: Message, ids: _CallIds) -> Json:
    answered = {} if message.tool_call_id is None else {"tool_call_id": ids.of_result(message.tool_call_id)}
    return message.for_template() | {"role": "tool"} | answered


def _in_channels(messages: list[Json]) -> list[Json]:
    """Adapt messages to Harmony's template, which credits a result to the latest call, and has `thinking`."""
    groups, of_call = list[list[Json]](), dict[str, list[Json]]()
    for message in messages:
        if thought := message.get("reasoning") or message.get("reasoning_content"):
            message["thinking"] = thought
        if calls := message.get("tool_calls"):
            if message.get("thinking") and message["content"]:  # The template takes only one of them beside a call.
                message |= {"thinking": f"{message['thinking']}\n\n{message['content']}", "content": ""}
            groups.append([message])
            of_call[calls[0]["id"]] = groups[-1]
        elif group := of_call.pop(message.get("tool_call_id", ""), None):
            group.append(message)
        else:
            groups.append([message])
    return [message for group in groups for message in group]
