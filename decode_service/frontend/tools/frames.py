r"""Builds the frame of a reply that may call tools: the model's call format, around each tool's own snapshot.

With one tool `add`, parallel calls, `tool_choice` "auto", and a model for which <tool_call> is text, the paths are:

    START   -> END      any text without <tool_call>
    START   -> NAME     any text up to and including <tool_call>, then \n{"name": "
    NAME    -> CALLED   add", "arguments": and a space, then the snapshot of add's parameters
    CALLED  -> NAME     }\n</tool_call>\n<tool_call>\n{"name": "
    CALLED  -> END      }\n</tool_call>

Each further tool adds one path from NAME to CALLED. If a call is required, START leads only to NAME, by the opening.
"""

from collections.abc import Mapping
from itertools import count

from decode_service.frontend.request.tools import ToolPolicy
from decode_service.frontend.tools.call_format import CallFormat, split_special_tokens
from guiderail_shared.grammar.frame import Frame, Reads, Step
from guiderail_shared.tokens.vocabulary import Vocabulary

_START, _NAME, _CALLED, _END = range(4)
_INPUT = '{"input": "', '"}'


def build_frame(
    call_format: CallFormat,
    policy: ToolPolicy,
    arguments: Mapping[str, tuple[Reads, str]],
    answer: str | None,
    vocabulary: Vocabulary,
) -> Frame:
    """Build the frame for the calls that `policy` allows.

    `arguments` has, for each tool, how its part is read and that part's snapshot key. Unless a call is required, a
    reply may instead be the snapshot whose key is `answer` or, without one, free text.
    """
    steps, nodes = list[Step](), count(_END + 1)

    def add_path(source: int, target: int, *parts: str | tuple[Reads, str]) -> None:
        reads = [
            one for part in parts for one in (literal_steps(part, vocabulary) if isinstance(part, str) else [part])
        ]
        waypoints = [source, *(next(nodes) for _ in reads[1:]), target]
        steps.extend(Step(at, *one, to) for at, one, to in zip(waypoints, reads, waypoints[1:], strict=False))

    for name in policy.names:
        before, after = _INPUT if arguments[name][0] is Reads.QUOTED else ("", "")
        add_path(_NAME, _CALLED, name + call_format.middle + before, arguments[name], after)
    add_path(_CALLED, _END, call_format.closing)
    if policy.is_parallel:
        add_path(_CALLED, _NAME, call_format.separator)
    finals = [_END] if call_format.closing else [_END, _CALLED]

    marker = call_format.marker
    if policy.is_required or answer or not marker:
        for opening in dict.fromkeys((call_format.opening, call_format.tag + call_format.opening)):
            add_path(_START, _NAME, opening)
        if not policy.is_required:
            add_path(_START, _END, (Reads.PART, answer) if answer else (Reads.UNLIKE, call_format.opening))
    elif literal_steps(marker, vocabulary)[-1][0] is Reads.TOKEN:
        add_path(_START, after_text := next(nodes), (Reads.WITHOUT, ""))
        add_path(after_text, _NAME, call_format.opening)
        finals.append(after_text)
    else:
        add_path(_START, _END, (Reads.WITHOUT, marker))
        add_path(_START, _NAME, (Reads.UNTIL, marker), call_format.opening.removeprefix(marker))
    apart = ((answer, marker),) if answer and not policy.is_required else ()
    return Frame(steps=tuple(steps), finals=tuple(finals), apart=apart)


def literal_steps(text: str, vocabulary: Vocabulary) -> list[tuple[Reads, str]]:
    """Return the steps that read a fixed text, in which the name of a special token stands for that token."""
    return [
        (Reads.TOKEN if is_token else Reads.TEXT, piece) for piece, is_token in split_special_tokens(text, vocabulary)
    ]
