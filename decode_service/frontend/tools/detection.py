"""Finds a model's call format, by having its chat template render made-up calls of `probe_tool`.

The first of these holds: the template writes a known format; it writes a name and then JSON, and the text around those
is the format; it writes no calls, but its source has the signs of a known format. Otherwise it gets `FALLBACK`.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from jinja2 import TemplateError

from decode_service.frontend.request.tools import NAME
from decode_service.frontend.tools import families
from decode_service.frontend.tools.call_format import FALLBACK, CallFormat, TemplateSupport
from decode_service.frontend.tools.spellings import usual
from guiderail_shared.tokens.vocabulary import Vocabulary

Render = Callable[..., str]  # Takes messages, and the options of `apply_chat_template`.

_REASONING = re.compile(r".*</think>\s*", re.DOTALL)
_CALL_ID = re.compile(r', "id": "«id»"|\[CALL_ID\]«id»')  # The server makes the ids, so a model may leave them out.
_MENTIONS_CALLS = re.compile(r"tool_calls|<\|tool\|>")
_TOKEN = re.compile(r"\[[A-Z_]+\]")
_CALL: dict[str, Any] = {"name": "probe_tool", "arguments": {"probe_key": "probe_value"}}
_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
_DESCRIPTION = "Probe description."
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": _DESCRIPTION, "parameters": _SCHEMA}}]
_NAMES = {"<tool_call>": "hermes", "[TOOL_CALLS]": "mistral"}  # Of learned formats, by their markers.


class Detected(NamedTuple):
    """The format to use, and what the log should warn of."""

    call_format: CallFormat
    warning: str = ""


def detect(render: Render, source: str, vocabulary: Vocabulary, name: str = "") -> Detected:
    """Return the format of a template, whose text is `source`, or else the one with this `name`."""
    probe, name = _Probe(render, vocabulary), families.ALIASES.get(name, name)
    found = next(filter(probe.writes, families.SEARCHED), None) or probe.learn()
    if not found and not probe.writes_any_call:
        signs = (known for known, texts in families.SIGNS.items() if all(text in source for text in texts))
        found = _named(next(signs, ""), vocabulary)
    warning = ""
    if name and not (found and found.name == name):
        chosen = _named(name, vocabulary)
        warning = "" if chosen else f"--tool-call-parser {name} is not known here, so the chat template decides"
        found = chosen or found
    if found:
        return Detected(found._replace(template=probe.support(found)).with_tokens(vocabulary), warning)
    if probe.writes_any_call or probe.shows_tools or _MENTIONS_CALLS.search(source):
        warning = (
            "the chat template has a way of its own to offer or call tools, which is not known here. The model is told "
            "to use <tool_call> tags instead, and may call tools less well. --tool-call-parser chooses another format"
        )
    return Detected(FALLBACK.with_tokens(vocabulary), warning)


def shows_references(render: Render) -> bool:
    """Tell whether a template shows the part of a tool's schema that a `$ref` leads to."""
    schema = {"type": "object", "properties": {"key": {"$ref": "#/$defs/One"}}, "$defs": {"One": _SCHEMA}}
    tool = {"type": "function", "function": {"name": "probe_tool", "description": _DESCRIPTION, "parameters": schema}}
    try:
        return "probe_key" in render([{"role": "user", "content": "Hello."}], tools=[tool])
    except (TemplateError, TypeError, ValueError, RecursionError):
        return False


def _named(name: str, vocabulary: Vocabulary) -> CallFormat | None:
    formats = [one for one in families.KNOWN if one.name == name]
    fitting = (one for one in formats if vocabulary.named.keys() >= set(_TOKEN.findall("".join(one.middles))))
    return next(fitting, None)


class _Probe:
    """Renders made-up conversations with one template."""

    def __init__(self, render: Render, vocabulary: Vocabulary) -> None:
        self._render, self._vocabulary = render, vocabulary
        self._with_text = self._rendered({"role": "assistant", "content": "§"})
        self.shows_tools = _DESCRIPTION in self._with_text
        self.writes_any_call = "probe_value" in self._rendered(_calling(1))

    def writes(self, call_format: CallFormat, count: int = 1) -> bool:
        """Tell whether the template writes so many calls in this format. Python's two quotes count as one."""
        message, wanted = _calling(count, call_format.call_id), call_format.write([_CALL] * count)
        text = self._rendered(message) if call_format.marker or call_format.channels else self._turn(message).lstrip()
        text = re.sub(r"probe_tool:\d", "probe_tool:0", text).replace("'", '"')
        return wanted in text if call_format.marker or call_format.channels else text.startswith(wanted)

    def support(self, call_format: CallFormat) -> TemplateSupport:
        """Find what the template does for a format."""
        if call_format.template.writes_calls:  # It was learned from this template.
            return call_format.template
        writes_calls = self.writes(call_format)
        message = _calling(1, call_format.call_id) if writes_calls else {"role": "assistant", "content": "§"}
        # R1's distills have its template but not its tokens, and that opens neither a turn nor a thought after results.
        is_foreign = call_format.name == "deepseek_v3" and call_format.marker not in self._vocabulary.named
        result = {"role": "tool", "tool_call_id": "probeid00", "content": "probe_result"}
        return TemplateSupport(
            # A template that has another format also tells the model to use it.
            shows_tools=self.shows_tools and (writes_calls or not self.writes_any_call),
            writes_calls=writes_calls,
            joins_calls=writes_calls and self._rendered(_calling(2)).count("probe_value") == 2,
            writes_results=not is_foreign and "probe_result" in self._rendered(message, result),
        )

    def learn(self) -> CallFormat | None:
        """Return the template's own format, if it shows tools and writes a call as a name and then JSON."""
        if not (single := self._around(1)):
            return None
        opening, middle, closing = single
        if not opening.strip() or not middle or re.match(NAME, middle):
            return None
        match self._around(2):
            case [first, _, separator, _, last] if (first, last) == (opening, closing):
                joins_calls = True
            case _:
                separator, joins_calls = f"{closing}; {opening}", False
        parts = (opening.lstrip(), middle, separator, closing)
        spellings = (tuple(dict.fromkeys((_CALL_ID.sub("", part), part))) for part in parts)
        learned = CallFormat("template", next(spellings), next(spellings), next(spellings), next(spellings))
        if learned.write([_CALL]) == families.LLAMA.write([_CALL]):
            learned = families.LLAMA
        elif not learned.marker:
            learned = learned._replace(openings=(opening,), prefix=families.LLAMA.prefix)
        support = TemplateSupport(shows_tools=True, writes_calls=True, joins_calls=joins_calls, writes_results=True)
        return learned._replace(name=_NAMES.get(learned.marker, learned.name), template=support)

    def _around(self, count: int) -> list[str] | None:
        """Return the spellings before, between and after the names and the JSON of so many calls, or None."""
        turn = re.sub(r"probeid0\d", "«id»", self._turn(_calling(count)))
        around = re.split(f"probe_tool|{re.escape(json.dumps(_CALL['arguments']))}", turn.rstrip())
        is_usable = len(around) == 2 * count + 1 and "probe" not in "".join(around)
        is_usable &= turn.find("probe_tool") < turn.find("probe_key") and usual(rest := _CALL_ID.sub("", turn)) == rest
        return around if is_usable and self.shows_tools else None

    def _turn(self, message: dict[str, Any]) -> str:
        """Return what the model would write of a message: all that follows its thoughts, up to a stop token."""
        text, vocabulary = self._rendered(message), self._vocabulary
        start = next((at for at, pair in enumerate(zip(self._with_text, text, strict=False)) if pair[0] != pair[1]), 0)
        if text.rfind("<", 0, start) > text.rfind(">", 0, start):  # The two diverge inside a tag.
            start = text.rfind("<", 0, start)
        turn = _REASONING.sub("", text[start:])
        for name in (name for name, token in vocabulary.named.items() if token in vocabulary.stop_tokens):
            turn = turn.partition(name)[0]
        return turn

    def _rendered(self, *messages: dict[str, Any]) -> str:
        """Render a question and then these messages. Return "" if the template rejects them."""
        try:
            return self._render([{"role": "user", "content": "Hello."}, *messages], tools=_TOOLS)
        except (TemplateError, TypeError, ValueError):
            return ""


def _calling(count: int, id_form: str = "") -> dict[str, Any]:
    ids = ((id_form or "probeid0{number}").format(name=_CALL["name"], number=number) for number in range(count))
    calls = [{"id": call_id, "type": "function", "function": _CALL} for call_id in ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}
