r"""Builds the frame of a reply that may call tools: the model's call format, around each tool's own snapshot.

With one tool `add`, parallel calls, `tool_choice` "auto", and a model for which <tool_call> is text, the paths are:

    START   -> END      any text without <tool_call>
    START   -> NAME     any text up to and including <tool_call>, then \n{"name": "
    NAME    -> CALLED   add", "arguments": and a space, then the snapshot of add's parameters
    CALLED  -> NAME     }\n</tool_call>\n<tool_call>\n{"name": "
    CALLED  -> END      }\n</tool_call>

Each further tool adds one path from NAME to CALLED. If a call is required, START leads only to NAME, by the opening.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import count

from decode_service.frontend.request.tools import ToolPolicy
from decode_service.frontend.tools.arguments.writing import write_arguments
from decode_service.frontend.tools.call_format import CallFormat, Channels
from decode_service.frontend.tools.marked import split_special_tokens
from decode_service.frontend.tools.spellings import any_regex, as_regex, usual
from guiderail_shared.grammar.frame import Frame, Reads, Step
from guiderail_shared.grammar.syntax import split_at_tokens
from guiderail_shared.tokens.vocabulary import Vocabulary

_START, _NAME, _CALLED, _END = range(4)
_ANY_TEXT = Reads.WITHOUT, ""

_Part = str | tuple[Reads, str]  # A spelling, or a step.


def build_frame(
    call_format: CallFormat, policy: ToolPolicy, arguments: Mapping[str, tuple[Reads, str]], answer: str | None
) -> Frame:
    """Build the frame for the calls that `policy` allows.

    `arguments` has, for each tool, how its part is read and that part's snapshot key. Unless a call is required, a
    reply may instead be the snapshot whose key is `answer` or, without one, free text.
    """
    graph, leads = _Graph(call_format.tokens), call_format.leads(policy.names)
    _add_calls(graph, call_format, policy, arguments)
    if policy.is_required or answer or not call_format.marker:
        graph.add_each(_START, _NAME, call_format.prefixed_openings)
    if policy.is_required:
        return graph.frame()
    if call_format.channels:
        _add_messages(graph, call_format.channels, answer)
    elif answer:
        graph.add(_START, _END, (Reads.PART, answer))
        return graph.frame(apart=tuple((answer, lead) for lead in leads))
    elif call_format.marker:
        _add_text_before_marker(graph, call_format)
    else:
        graph.add(_START, _END, (Reads.UNMATCHED, any_regex(leads)))
    return graph.frame()


def literal_steps(text: str, vocabulary: Vocabulary) -> list[tuple[Reads, str]]:
    """Return the steps that read a fixed text, in which the name of a special token stands for that token."""
    return [
        (Reads.TOKEN if is_token else Reads.TEXT, piece) for piece, is_token in split_special_tokens(text, vocabulary)
    ]


class _Graph:
    """A frame that is being built."""

    def __init__(self, tokens: tuple[str, ...]) -> None:
        self.steps, self.finals = list[Step](), [_END]
        self._tokens, self._nodes = tokens, count(_END + 1)

    def node(self, *, is_final: bool = False) -> int:
        node = next(self._nodes)
        self.finals += [node] * is_final
        return node

    def add(self, source: int, target: int, *parts: _Part) -> None:
        """Add a path that reads the parts in turn."""
        reads = [one for part in parts for one in (self._spelled(part) if isinstance(part, str) else [part])]
        waypoints = [source, *(self.node() for _ in reads[1:]), target]
        self.steps += (Step(at, *one, to) for at, one, to in zip(waypoints, reads, waypoints[1:], strict=False))

    def add_each(self, source: int, target: int, spellings: Iterable[str]) -> None:
        for spelling in spellings:
            self.add(source, target, spelling)

    def frame(self, apart: tuple[tuple[str, str], ...] = ()) -> Frame:
        return Frame(steps=tuple(self.steps), finals=tuple(self.finals), apart=apart)

    def _spelled(self, spelling: str) -> Iterator[tuple[Reads, str]]:
        for text, is_token in split_at_tokens(spelling, self._tokens):
            if is_token:
                yield Reads.TOKEN, text
            else:
                yield (Reads.TEXT, text) if usual(text) == text else (Reads.MATCH, as_regex(text))


def _add_calls(
    graph: _Graph, call_format: CallFormat, policy: ToolPolicy, arguments: Mapping[str, tuple[Reads, str]]
) -> None:
    """Add the paths from the first name to the end."""
    for name in policy.names:
        before, part, after = _arguments(call_format, name, *arguments[name])
        if call_format.middles == (usual(call_format.middles[0]),):
            graph.add(_NAME, _CALLED, name + call_format.middles[0] + before, part, after)
        else:  # All tools then share the automata of the middles.
            graph.add(_NAME, named := graph.node(), name)
            graph.add_each(named, opened := graph.node(), call_format.middles)
            graph.add(opened, _CALLED, before, part, after)
    graph.add_each(_CALLED, _END, call_format.closings)
    if policy.is_parallel:
        graph.add_each(_CALLED, _NAME, call_format.separators)
    graph.finals += [_CALLED] * ("" in call_format.closings)


def _arguments(call_format: CallFormat, name: str, reads: Reads, key: str) -> tuple[str, tuple[Reads, str], str]:
    """Return the step for a tool's part, with the texts around it. A custom tool's input is its only argument."""
    if reads is Reads.PART:
        return "", (reads, key), ""
    syntax = call_format.syntax
    before, after = write_arguments({"input": "§"}, syntax).split("§")
    if syntax and syntax.after_value:
        return before, (Reads.RAW, json.dumps([name, key, syntax.after_value])), after
    return before, (reads, key), after


def _add_text_before_marker(graph: _Graph, call_format: CallFormat) -> None:
    marker = call_format.marker
    if any(name in marker for name in call_format.tokens):
        graph.add(_START, after_text := graph.node(is_final=True), _ANY_TEXT)
        graph.add_each(after_text, _NAME, call_format.openings)
    else:
        graph.add(_START, _END, (Reads.WITHOUT, marker))
        for opening in call_format.openings:
            graph.add(_START, _NAME, (Reads.UNTIL, marker), opening.removeprefix(marker))


def _add_messages(graph: _Graph, channels: Channels, answer: str | None) -> None:
    """Add the answer under its header and, unless that is constrained, remarks before it or before a call."""
    graph.add(_START, _END, channels.answer, (Reads.PART, answer) if answer else _ANY_TEXT)
    if not answer:
        graph.add(_START, after_text := graph.node(is_final=True), channels.preamble, _ANY_TEXT)
        graph.add(after_text, _START, channels.next_message)
