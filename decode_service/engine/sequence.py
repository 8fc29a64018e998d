"""A request inside the engine.

Between steps its lease covers the tokens that have been computed, which is never all of them: the last token is still
to be run, for the logits of the next.
"""

from dataclasses import dataclass, field

from decode_service.engine import sampler
from decode_service.engine.messages import Origin, Progress, Request, Token
from decode_service.engine.radix import Lease
from decode_service.engine.reply import Reply
from shared.jit import Bits, Floats


@dataclass(eq=False)
class Sequence:
    request: Request
    reply: Reply
    lease: Lease
    tokens: list[int] = field(init=False)
    news: list[Token] = field(default_factory=list)  # Not yet reported.
    computed_in_all: int = 0  # Rows spent on it, repeats after a preemption included.
    cached_tokens: int | None = None  # Known once its prompt has been scheduled.
    overtaken: int = 0  # By later arrivals, while it waited.

    def __post_init__(self) -> None:
        self.tokens = list(self.request.prompt)

    @property
    def computed(self) -> int:
        return len(self.lease.slots)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def is_scored(self) -> bool:
        """Whether it reports log-probabilities, so that even a forced token has to wait for its logits."""
        return self.request.sampling.top_logprobs is not None

    @property
    def is_finished(self) -> bool:
        return self.reply.finish is not None and not self.reply.due

    def open(self) -> None:
        self.reply.open()
        if not self.is_scored:
            self._take_all()

    def advance(self, logits: Floats, guess: int | None) -> None:
        """Append the next token and any that need no logits of their own. Overwrites `logits`."""

        def choose(mask: Bits | None) -> Token:
            token = sampler.sample(logits, mask, self.request, self.tokens)
            return Token(token, Origin.DRAFTED if token == guess else Origin.SAMPLED)

        logprobs = sampler.log_softmax(logits) if self.is_scored else None
        if not self.reply.due:
            self.reply.extend(choose)
        if logprobs is None:
            self._take_all()
        elif self.reply.due:
            self._take(sampler.scored(self.reply.due.popleft(), logprobs, self.request.sampling.top_logprobs or 0))

    def report(self) -> Progress:
        news, self.news = self.news, []
        finish = self.reply.finish if self.is_finished else None
        return Progress(self.request.id, news, self.cached_tokens or 0, finish, self.reply.is_closed)

    def _take_all(self) -> None:
        while self.reply.due:
            self._take(self.reply.due.popleft())

    def _take(self, token: Token) -> None:
        self.tokens.append(token.id)
        self.news.append(token)
