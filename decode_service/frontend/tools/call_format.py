r"""Describes how a model writes tool calls: the fixed texts around names and arguments, and the syntax of those.

<tool_call>\n{"name": "add", "arguments": {"n": 1}}\n</tool_call>

opening    <tool_call>\n{"name": "                    Its marker is <tool_call>
middle     ", "arguments":                            With a space at its end
separator  }\n</tool_call>\n<tool_call>\n{"name": "   From one call's arguments to the next one's name
closing    }\n</tool_call>
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from decode_service.frontend.tools.arguments.writing import write_arguments
from decode_service.frontend.tools.marked import special_token_names
from decode_service.frontend.tools.spellings import usual
from guiderail_shared.grammar.syntax import ArgumentSyntax
from guiderail_shared.tokens.vocabulary import Vocabulary

_MARKER = re.compile(r"<[^<>\s]+>|\[\w+\]")


class Channels(NamedTuple):
    """The texts that divide a reply into messages, in a format where prose needs a header too."""

    answer: str  # The header of the answer.
    preamble: str  # That of a remark before a call.
    next_message: str  # What ends such a remark.


class TemplateSupport(NamedTuple):
    """What a chat template does for a format. The server writes the rest into the messages as text."""

    shows_tools: bool = False
    writes_calls: bool = False
    joins_calls: bool = False  # Whether it can write several in one message.
    writes_results: bool = False


class CallFormat(NamedTuple):
    """One family's way to write calls. Each of its four parts lists `spellings`, the usual one first.

    The order is: opening, name, middle, arguments; then separator, name, middle, arguments for each further call;
    closing. With no separator, a reply has one call.
    """

    name: str
    openings: tuple[str, ...]
    middles: tuple[str, ...]
    separators: tuple[str, ...]
    closings: tuple[str, ...]
    syntax: ArgumentSyntax | None = None  # Of the arguments, unless they are JSON.
    prefix: str = ""  # What may come before the opening: whitespace, or a token where the opening has no marker.
    channels: Channels | None = None
    call_id: str = ""  # The form of an id in the prompt, if the model reads a `name` and a `number` in it.
    template: TemplateSupport = TemplateSupport()
    tokens: tuple[str, ...] = ()  # The special tokens whose names stand in these texts.

    @property
    def marker(self) -> str:
        """The tag that sets the opening apart from prose, if any. Without one, calls must be the whole reply."""
        return found[0] if not self.channels and (found := _MARKER.match(self.openings[0])) else ""

    @property
    def prefixed_openings(self) -> tuple[str, ...]:
        """The openings, with and without the prefix."""
        return tuple(dict.fromkeys(prefix + opening for prefix in ("", self.prefix) for opening in self.openings))

    def leads(self, names: Sequence[str]) -> list[str]:
        """Return the spellings by which the very start of a reply shows that it calls one of these tools."""
        if self.marker:
            return list(dict.fromkeys((self.marker, self.prefix + self.marker)))
        if self.openings == ("[",):  # Prose can start so too.
            return [f"{opening}{name}(" for opening in self.prefixed_openings for name in names]
        first, *others = self.prefixed_openings
        if first.startswith("{") and usual(first) != first:  # In any other layout, this may be an answer in JSON.
            return [usual(first), *(f'{first}{name}"' for name in names), *others]
        return [first, *others]

    def with_marker(self, vocabulary: Vocabulary) -> "CallFormat":
        """Return a format whose calls cannot be taken for an answer in JSON."""
        if self.marker or self.channels:
            return self
        if not self.prefix:
            return FALLBACK.with_tokens(vocabulary)
        return self._replace(openings=tuple(self.prefix + opening for opening in self.openings), prefix="")

    def with_tokens(self, vocabulary: Vocabulary) -> "CallFormat":
        """Return the format for one model, with the names in its texts that are special tokens there."""
        syntax, special = self.syntax, special_token_names(vocabulary)
        prefix = self.prefix if self.prefix.isspace() or self.prefix in special else ""
        parts = *self.openings, *self.middles, *self.separators, *self.closings, *(self.channels or ())
        texts = "\n".join((*parts, prefix, *(syntax.texts if syntax else ())))
        tokens = tuple(name for name in special if name in texts)
        return self._replace(
            prefix=prefix, tokens=tokens, syntax=syntax and syntax.model_copy(update={"tokens": tokens})
        )

    def write(self, calls: Sequence[dict[str, Any]]) -> str:
        """Write calls, each a `name` and its `arguments`, as the model usually would."""
        opening, middle, closing = (usual(part[0]) for part in (self.openings, self.middles, self.closings))
        separator = usual(self.separators[0]) if self.separators else closing + opening
        texts = (call["name"] + middle + write_arguments(call["arguments"], self.syntax) for call in calls)
        return opening + separator.join(texts) + closing


_OPENING, _CLOSING = '<tool_call>\n{"name": "', "}\n</tool_call>"
FALLBACK = CallFormat("fallback", (_OPENING,), ('", "arguments": ',), (f"{_CLOSING}\n{_OPENING}",), (_CLOSING,))
