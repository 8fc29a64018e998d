"""A request inside the engine.

Between steps its lease covers the tokens that have been computed, which is never all of them: the last token is still
to be run, for the logits of the next.
"""

from dataclasses import dataclass, field

from decode_service.engine.messages import Request
from decode_service.engine.radix import Lease
from shared.matcher import Matcher


@dataclass(eq=False)
class Sequence:
    request: Request
    matcher: Matcher | None = None
    tokens: list[int] = field(init=False)
    lease: Lease = field(init=False)
    draft: list[int] = field(default_factory=list)  # Guesses at the next tokens, for the next step to check.
    computed_in_all: int = 0  # Rows spent on it, repeats after a preemption included.
    cached_tokens: int = 0

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)
        self.lease = Lease(self.request.cache_salt)

    @property
    def computed(self) -> int:
        return len(self.lease.slots)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)
