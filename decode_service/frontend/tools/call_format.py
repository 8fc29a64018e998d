r"""Detects how a model writes tool calls, by having its chat template render made-up ones.

The template renders one call of `probe_tool`, then two. The text around the names and the arguments is the format:

    <tool_call>\n{"name": "probe_tool", "arguments": {"probe_key": "probe_value"}}\n</tool_call>

    opening    <tool_call>\n{"name": "                    Its marker is <tool_call>
    middle     ", "arguments":                            With a space at its end
    separator  }\n</tool_call>\n<tool_call>\n{"name": "   From one call's arguments to the next one's name
    closing    }\n</tool_call>

A special token has no text, so the output parser reads *marked* bytes, where its name stands between `SPECIAL_MARK`s.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jinja2 import TemplateError

from decode_service.frontend.request.tools import NAME
from guiderail_shared.tokens.vocabulary import SPECIAL_MARK, Vocabulary

Render = Callable[..., str]  # Takes messages, and the options of `apply_chat_template`.

_LLAMA_TAG = "<|python_tag|>"
_MARKER = re.compile(r"<[^<>\s]+>|\[\w+\]")
_REASONING = re.compile(r".*</think>\s*", re.DOTALL)
_CALL_ID = re.compile(r'(, "id": "probeid0\d")|(\[CALL_ID\]probeid0\d)')  # The server makes the ids.
_ARGUMENTS = {"probe_key": "probe_value"}


class CallFormat(NamedTuple):
    """The fixed texts that a model writes around the names and arguments of its calls.

    The order is: opening, name, middle, arguments; then separator, name, middle, arguments for each further call;
    closing.
    """

    opening: str
    middle: str
    separator: str
    closing: str
    tag: str = ""  # A token that may come before an opening which has no marker.
    is_native: bool = True  # Whether it is the template's own. If not, tools are offered in an instruction.
    joins_calls: bool = True  # Whether the template can write several calls in one message.

    @property
    def marker(self) -> str:
        """The tag that sets the opening apart from prose, if any. Without one, calls must be the whole reply."""
        return found[0] if (found := _MARKER.match(self.opening)) else ""

    def with_marker(self) -> "CallFormat":
        """Return a format whose opening has a marker, so that it cannot be taken for an answer in JSON."""
        return self if self.marker else self._replace(opening=self.tag + self.opening, tag="") if self.tag else FALLBACK

    def write(self, calls: list[dict[str, Any]]) -> str:
        texts = (call["name"] + self.middle + json.dumps(call["arguments"], ensure_ascii=False) for call in calls)
        return self.opening + self.separator.join(texts) + self.closing


_OPENING, _CLOSING = '<tool_call>\n{"name": "', "}\n</tool_call>"
FALLBACK = CallFormat(_OPENING, '", "arguments": ', f"{_CLOSING}\n{_OPENING}", _CLOSING, is_native=False)


def detect(render: Render, vocabulary: Vocabulary) -> CallFormat:
    """Return the template's own format if it shows tools and writes a call as a name and JSON, or else `FALLBACK`."""
    if not (single := _probe(render, vocabulary, 1)):
        return FALLBACK
    opening, middle, closing = single
    if not opening.strip() or not middle or re.match(NAME, middle):
        return FALLBACK
    match _probe(render, vocabulary, 2):
        case [first, _, separator, _, last] if (first, last) == (opening, closing):
            detected = CallFormat(opening, middle, separator, closing)
        case _:
            detected = CallFormat(opening, middle, f"{closing}; {opening}", closing, joins_calls=False)
    if _MARKER.match(opening.lstrip()):
        detected = detected._replace(opening=opening.lstrip())
    has_tag = not detected.marker and _LLAMA_TAG in _special_token_names(vocabulary)
    return detected._replace(tag=_LLAMA_TAG) if has_tag else detected


def split_special_tokens(text: str, vocabulary: Vocabulary) -> Iterator[tuple[str, bool]]:
    """Split a text at the names of special tokens. Yield each piece, with whether it is such a name."""
    names = sorted((name for name in _special_token_names(vocabulary) if name in text), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
    return ((part, bool(index % 2)) for index, part in enumerate(parts) if part)


def marked_text(text: str, vocabulary: Vocabulary) -> bytes:
    """Return the bytes that `marked_token` gives for the tokens of this text."""
    parts = split_special_tokens(text, vocabulary)
    return b"".join(
        SPECIAL_MARK + part.encode() + SPECIAL_MARK if is_token else part.encode() for part, is_token in parts
    )


def marked_token(token: int, vocabulary: Vocabulary) -> bytes:
    """Return a token's bytes or, for a special token, its name between two `SPECIAL_MARK`s."""
    return vocabulary.tokens[token] or SPECIAL_MARK + vocabulary.names.get(token, "").encode() + SPECIAL_MARK


def unmarked(read: bytes) -> bytes:
    """Turn marked bytes into plain text, in which a special token stands as its name."""
    return read.replace(SPECIAL_MARK, b"")


def _special_token_names(vocabulary: Vocabulary) -> list[str]:
    return [name for name, token in vocabulary.named.items() if not vocabulary.tokens[token]]


def _probe(render: Render, vocabulary: Vocabulary, count: int) -> list[str] | None:
    """Render `count` made-up calls, and return the texts before, between and after their names and arguments.

    Return None if the template does not show tools, or writes calls in some other shape.
    """
    schema = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
    function = {"name": "probe_tool", "description": "Probe description.", "parameters": schema}
    tools, question = [{"type": "function", "function": function}], {"role": "user", "content": "Hello."}
    called = {"type": "function", "function": {"name": "probe_tool", "arguments": _ARGUMENTS}}
    calls = [{"id": f"probeid0{number}", **called} for number in range(count)]
    try:
        with_text = render([question, {"role": "assistant", "content": "§"}], tools=tools)
        with_calls = render([question, {"role": "assistant", "content": "", "tool_calls": calls}], tools=tools)
    except (TemplateError, TypeError, ValueError):
        return None
    start = next((at for at, pair in enumerate(zip(with_text, with_calls, strict=False)) if pair[0] != pair[1]), 0)
    if with_calls.rfind("<", 0, start) > with_calls.rfind(">", 0, start):  # The two diverge inside a tag.
        start = with_calls.rfind("<", 0, start)
    turn = _CALL_ID.sub("", _REASONING.sub("", with_calls[start:]))
    for name in (name for name, token in vocabulary.named.items() if token in vocabulary.stop_tokens):
        turn = turn.partition(name)[0]
    around = re.split(f"probe_tool|{re.escape(json.dumps(_ARGUMENTS))}", turn.rstrip())
    is_usable = len(around) == 2 * count + 1 and "probe" not in "".join(around)
    is_usable &= turn.find("probe_tool") < turn.find("probe_key")
    return around if is_usable and "Probe description." in with_text else None
