"""One choice, from the engine's tokens to text and to the `guiderail` object that describes it."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from decode_service.api import fields
from decode_service.api.bodies import Body
from decode_service.api.text import TextStream
from decode_service.engine.messages import Finish, Origin, Part, Progress, Request, Token
from decode_service.grammars.plans import Enforced


@dataclass
class Delta:
    """A piece of one choice, or all of it. `tokens` are those that have text. The last piece has `details`."""

    index: int
    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    finish: Finish | None = None
    details: dict[str, Any] | None = None


class Choice:
    def __init__(
        self, index: int, request: Request, body: Body, grammar: Enforced | None, texts: Sequence[bytes]
    ) -> None:
        self.request = request
        self.origins = Counter[Origin]()
        self.cached_tokens = 0
        self._index, self._body, self._grammar, self._texts = index, body, grammar, texts
        self._stream = TextStream([body.stop] if isinstance(body.stop, str) else body.stop)
        self._parts = {part: bytearray() for part in Part}

    @property
    def generated(self) -> int:
        return self.origins.total()

    async def advance(self, progress: Progress) -> Delta:
        self.cached_tokens = progress.cached_tokens
        delta = Delta(self._index, finish=progress.finish)
        for token in progress.tokens:
            self.origins[token.origin] += 1
            if token.part != Part.STOP:
                may_stop = token.part == Part.PROSE and self.generated > self._body.min_tokens
                delta.tokens.append(token)
                delta.text += self._stream.push(self._texts[token.id], may_stop=may_stop)
                self._parts[token.part] += self._texts[token.id]
            if self._stream.stopped:
                delta.finish = Finish.STOP
                break
        if delta.finish:
            delta.text += self._stream.flush()
            delta.details = await self._details(progress.is_closed)
            if progress.is_closed and self._body.on_budget == "close_as_stop":
                delta.finish = Finish.STOP
        return delta

    async def _details(self, is_closed: bool) -> dict[str, Any]:
        grammar, own = self._grammar, self._parts[Part.STRUCTURE]
        structure = bytes(own + self._parts[Part.CLOSING])
        checks = grammar.preface.checks if grammar else ()
        details = {
            "grammar": grammar and _describe(grammar),
            "closed_early": is_closed,
            "closed_fields": fields.closed_fields(structure, len(own))
            if is_closed and grammar and grammar.is_json
            else [],
            "relaxed_violations": await asyncio.to_thread(fields.violations, structure, checks) if checks else [],
            **{f"{origin}_tokens": self.origins[origin] for origin in Origin},
        }
        return details | {"structure_end": len(structure.decode(errors="ignore"))} if self._body.tail else details


def _describe(grammar: Enforced) -> dict[str, Any]:
    version, warnings = grammar.version, grammar.preface.warnings
    registered = {"subject": version.subject, "version": version.version} if version else {}
    return {"hash": grammar.digest, **registered, **({"warnings": warnings} if warnings else {})}
