"""The grammar of a reply that may call tools: a frame in the model's own format, around each tool's own snapshot."""

from collections.abc import Mapping
from itertools import count

from decode_service.frontend.request.tools import ToolPolicy
from decode_service.frontend.tools.call_format import CallFormat, pieces
from guiderail_shared.grammar.frame import Frame, Reads, Step
from guiderail_shared.tokens.vocabulary import Vocabulary

_START, _NAME, _CALLED, _END = range(4)
_INPUT = '{"input": "', '"}'


def frame(
    form: CallFormat,
    demand: ToolPolicy,
    arguments: Mapping[str, tuple[Reads, str]],
    answer: str | None,
    vocabulary: Vocabulary,
) -> Frame:
    """`arguments` say how to read each tool's part. Unless a call is required, a reply may be the `answer` or text."""
    steps, nodes = list[Step](), count(_END + 1)

    def path(source: int, target: int, *parts: str | tuple[Reads, str]) -> None:
        reads = [one for part in parts for one in (spelling(part, vocabulary) if isinstance(part, str) else [part])]
        stops = [source, *(next(nodes) for _ in reads[1:]), target]
        steps.extend(Step(at, *one, to) for at, one, to in zip(stops, reads, stops[1:], strict=False))

    for name in demand.names:
        before, after = _INPUT if arguments[name][0] is Reads.QUOTED else ("", "")
        path(_NAME, _CALLED, name + form.middle + before, arguments[name], after)
    path(_CALLED, _END, form.closing)
    if demand.is_parallel:
        path(_CALLED, _NAME, form.separator)
    finals = [_END] if form.closing else [_END, _CALLED]

    marker = form.marker
    if demand.is_required or answer or not marker:
        for opening in dict.fromkeys((form.opening, form.tag + form.opening)):
            path(_START, _NAME, opening)
        if not demand.is_required:
            path(_START, _END, (Reads.PART, answer) if answer else (Reads.UNLIKE, form.opening))
    elif spelling(marker, vocabulary)[-1][0] is Reads.TOKEN:
        path(_START, spoken := next(nodes), (Reads.WITHOUT, ""))
        path(spoken, _NAME, form.opening)
        finals.append(spoken)
    else:
        path(_START, _END, (Reads.WITHOUT, marker))
        path(_START, _NAME, (Reads.UNTIL, marker), form.opening.removeprefix(marker))
    apart = ((answer, marker),) if answer and not demand.is_required else ()
    return Frame(steps=tuple(steps), finals=tuple(finals), apart=apart)


def spelling(text: str, vocabulary: Vocabulary) -> list[tuple[Reads, str]]:
    """The steps that read a text, in which the name of a token that has no text stands for that token."""
    return [(Reads.TOKEN if is_token else Reads.TEXT, piece) for piece, is_token in pieces(text, vocabulary)]
