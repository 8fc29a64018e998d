"""Renders what a program has said so far, as messages or as the text that the model is given."""

from collections.abc import Sequence

from guiderail.dsl.endpoint import RuntimeEndpoint
from guiderail.dsl.expressions import Role
from guiderail.http import Json

Transcript = Sequence[str | Role]

_HERE = "\ue000"  # A private character, which marks the end of an unfinished message.


def messages_of(transcript: Transcript) -> list[Json]:
    return _split(transcript)[1]


def text_of(transcript: Transcript, backend: RuntimeEndpoint) -> str:
    """Render a transcript as a prompt. If its last message is open, the prompt ends inside that."""
    before, messages, after = _split(transcript)
    if not messages:
        return before
    if after is not None:
        return before + backend.render(messages, is_answered=False) + after
    *earlier, last = messages
    if earlier and last["role"] == "assistant":
        return before + backend.render(earlier, is_answered=True) + str(last["content"])
    marked = [*earlier, {**last, "content": last["content"] + _HERE}]
    return before + backend.render(marked, is_answered=False).rpartition(_HERE)[0]


def _split(transcript: Transcript) -> tuple[str, list[Json], str | None]:
    """Split a transcript into the text before its messages, the messages, and the text after them.

    The last is None while a message is open. Text between two messages joins the first.
    """
    before, messages = "", list[Json]()
    after: str | None = ""
    for piece in transcript:
        if isinstance(piece, Role):
            if piece.name and messages:
                messages[-1]["content"] += after or ""
            messages += [{"role": piece.name, "content": ""}] if piece.name else []
            after = None if piece.name else ""
        elif not messages:
            before += piece
        elif after is None:
            messages[-1]["content"] += piece
        else:
            after += piece
    return before, messages, after
