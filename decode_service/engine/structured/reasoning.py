"""Follows the free text that a reasoning model writes before its answer, and ends it in time for that answer."""

from collections.abc import Collection

from decode_service.engine.messages import OutputToken, ReasoningParams, ReplyPart, TokenOrigin


class ReasoningState:
    """Counts down one reply's thinking budget, and forces the closing mark when it is spent.

    `spare` is how many tokens the answer can do without. If the prompt has opened the thought, they cover its ending.
    """

    def __init__(self, reasoning: ReasoningParams, spare: int, stop_tokens: Collection[int]) -> None:
        self.is_over = False
        self._start, self._stop_tokens = reasoning.start, stop_tokens
        self._after_start, self._ending = _as_marks(reasoning.after_start), _as_marks(reasoning.ending)
        opening = 0 if self._start is None else 1 + len(self._after_start)
        self._left = min(reasoning.budget, spare - len(self._ending) - opening)

    @property
    def routine_room(self) -> int:
        """After how many more tokens of thought `take` has something to decide."""
        return 0 if self._start is not None else self._left

    def skip(self, count: int) -> None:
        """Count tokens of thought that did not go through `take`."""
        self._left -= count

    def open(self) -> list[OutputToken]:
        """Return the tokens that are forced at once: the ending of a thought that is open and has no room."""
        return [] if self._start is not None else self._ending_if_due()

    def take(self, sample: OutputToken) -> list[OutputToken]:
        """Return the tokens that a sample leads to. There are none if the model does not think, or has no room."""
        if self._start is not None:
            self.is_over, self._start = sample.id != self._start or self._left < 0, None
            if self.is_over:
                return []
            return [sample._replace(part=ReplyPart.MARK), *self._after_start, *self._ending_if_due()]
        if sample.id == self._ending[0].id:
            self.is_over = True
            return [sample._replace(part=ReplyPart.MARK), *self._ending[1:]]
        if sample.id in self._stop_tokens:
            self.is_over = True
            return self._ending
        self._left -= 1
        return [sample._replace(part=ReplyPart.REASONING), *self._ending_if_due()]

    def _ending_if_due(self) -> list[OutputToken]:
        self.is_over = self._left <= 0
        return self._ending if self.is_over else []


def _as_marks(tokens: tuple[int, ...]) -> list[OutputToken]:
    return [OutputToken(token, TokenOrigin.FORCED, ReplyPart.MARK) for token in tokens]
