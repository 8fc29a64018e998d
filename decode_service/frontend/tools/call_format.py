"""How a model writes its calls. It is learned from the chat template, by having that write out two made-up ones."""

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
_THOUGHT = re.compile(r".*</think>\s*", re.DOTALL)
_CALL_ID = re.compile(r'(, "id": "probeid0\d")|(\[CALL_ID\]probeid0\d)')  # The server makes the ids.
_ARGUMENTS = {"probe_key": "probe_value"}


class CallFormat(NamedTuple):
    """Calls are: opening, name, middle, arguments; then separator, name, middle, arguments for each more; closing."""

    opening: str
    middle: str
    separator: str
    closing: str
    tag: str = ""  # A token that may come before an opening which has no marker.
    is_native: bool = True
    joins_calls: bool = True  # Whether the template can write several calls in one message.

    @property
    def marker(self) -> str:
        """What sets the opening apart from prose. Without one, calls can only be the whole of a reply."""
        return found[0] if (found := _MARKER.match(self.opening)) else ""

    def marked(self) -> "CallFormat":
        """For where the opening alone could be taken for an answer in JSON."""
        return self if self.marker else self._replace(opening=self.tag + self.opening, tag="") if self.tag else FALLBACK

    def write(self, calls: list[dict[str, Any]]) -> str:
        texts = (call["name"] + self.middle + json.dumps(call["arguments"], ensure_ascii=False) for call in calls)
        return self.opening + self.separator.join(texts) + self.closing


_OPENING, _CLOSING = '<tool_call>\n{"name": "', "}\n</tool_call>"
FALLBACK = CallFormat(_OPENING, '", "arguments": ', f"{_CLOSING}\n{_OPENING}", _CLOSING, is_native=False)


def learn(render: Render, vocabulary: Vocabulary) -> CallFormat:
    """The fallback, unless the template shows tools and writes a call as a name and then JSON."""
    if not (single := _around_calls(render, vocabulary, 1)):
        return FALLBACK
    opening, middle, closing = single
    if not opening.strip() or not middle or re.match(NAME, middle):
        return FALLBACK
    match _around_calls(render, vocabulary, 2):
        case [first, _, separator, _, last] if (first, last) == (opening, closing):
            learned = CallFormat(opening, middle, separator, closing)
        case _:
            learned = CallFormat(opening, middle, f"{closing}; {opening}", closing, joins_calls=False)
    if _MARKER.match(opening.lstrip()):
        learned = learned._replace(opening=opening.lstrip())
    has_tag = not learned.marker and _LLAMA_TAG in _textless(vocabulary)
    return learned._replace(tag=_LLAMA_TAG) if has_tag else learned


def pieces(text: str, vocabulary: Vocabulary) -> Iterator[tuple[str, bool]]:
    """Its parts, each with whether it is the name of a token that has no text."""
    names = sorted((name for name in _textless(vocabulary) if name in text), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]
    return ((part, bool(index % 2)) for index, part in enumerate(parts) if part)


def as_read(text: str, vocabulary: Vocabulary) -> bytes:
    """The bytes that `token_as_read` gives for the tokens of this text."""
    parts = pieces(text, vocabulary)
    return b"".join(
        SPECIAL_MARK + part.encode() + SPECIAL_MARK if is_token else part.encode() for part, is_token in parts
    )


def token_as_read(token: int, vocabulary: Vocabulary) -> bytes:
    return vocabulary.tokens[token] or SPECIAL_MARK + vocabulary.names.get(token, "").encode() + SPECIAL_MARK


def spelled(read: bytes) -> bytes:
    """Bytes from `token_as_read` as plain text, in which a token that has no text stands as its name."""
    return read.replace(SPECIAL_MARK, b"")


def _textless(vocabulary: Vocabulary) -> list[str]:
    return [name for name, token in vocabulary.named.items() if not vocabulary.tokens[token]]


def _around_calls(render: Render, vocabulary: Vocabulary, count: int) -> list[str] | None:
    """The texts before, between and after the names and the arguments of so many calls, in the assistant's turn."""
    schema = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}}
    function = {"name": "probe_tool", "description": "Probe description.", "parameters": schema}
    tools, asked = [{"type": "function", "function": function}], {"role": "user", "content": "Hello."}
    called = {"type": "function", "function": {"name": "probe_tool", "arguments": _ARGUMENTS}}
    calls = [{"id": f"probeid0{number}", **called} for number in range(count)]
    try:
        spoken = render([asked, {"role": "assistant", "content": "§"}], tools=tools)
        written = render([asked, {"role": "assistant", "content": "", "tool_calls": calls}], tools=tools)
    except (TemplateError, TypeError, ValueError):
        return None
    start = next((at for at, pair in enumerate(zip(spoken, written, strict=False)) if pair[0] != pair[1]), 0)
    if written.rfind("<", 0, start) > written.rfind(">", 0, start):  # The two part inside a tag.
        start = written.rfind("<", 0, start)
    turn = _CALL_ID.sub("", _THOUGHT.sub("", written[start:]))
    for name in (name for name, token in vocabulary.named.items() if token in vocabulary.stop_tokens):
        turn = turn.partition(name)[0]
    around = re.split(f"probe_tool|{re.escape(json.dumps(_ARGUMENTS))}", turn.rstrip())
    is_usable = len(around) == 2 * count + 1 and "probe" not in "".join(around)
    is_usable &= turn.find("probe_tool") < turn.find("probe_key")
    return around if is_usable and "Probe description." in spoken else None
