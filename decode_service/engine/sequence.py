"""Holds a request while it is inside the engine.

With no step in flight, its lease covers the tokens that have been computed, which is never all of them: the last token
is still to be run, for the logits of the next.
"""

from contextlib import suppress
from dataclasses import dataclass, field

from decode_service.engine.cache.radix import Lease
from decode_service.engine.messages import EngineRequest, OutputToken, Owner, ReplyPart, RequestOutput, TokenOrigin
from decode_service.engine.sampling import SampleResult, SamplingRow
from decode_service.engine.structured.reply import ReplyState
from guiderail_shared.matcher.states import GrammarState


class SamplingError(RuntimeError):
    """No token can be chosen."""


class _NotSampledError(Exception):
    """The reply has come to another state than the one that its row was sampled for."""


@dataclass(eq=False)
class Sequence:
    """One choice: its prompt and reply so far as `tokens`, and the KV slots of those as its `lease`."""

    request: EngineRequest
    reply: ReplyState
    lease: Lease
    tokens: list[int] = field(init=False)
    owner: Owner = field(init=False)
    unreported: list[OutputToken] = field(default_factory=list)  # Not yet reported.
    computed_in_all: int = 0  # Rows spent on it, repeats after a preemption included.
    cached_tokens: int | None = None  # Known once its prompt has been scheduled.
    overtaken: int = 0  # By later arrivals, while it waited.
    arrival: int = 0  # Its number, in the order of arrival.

    def __post_init__(self) -> None:
        self.tokens = self.request.prompt[: self.request.scored_from]
        self.owner = self.request.owner

    @property
    def computed(self) -> int:
        """How many of its tokens have their keys and values in the pool, or in a step under way."""
        return len(self.lease.slots)

    @property
    def pending(self) -> int:
        """How many of its tokens have yet to go through the model."""
        return len(self.tokens) - self.computed

    @property
    def is_scored(self) -> bool:
        """Whether it reports log-probabilities, so that even a forced token has to wait for its logits."""
        return self.request.sampling.top_logprobs is not None

    @property
    def is_finished(self) -> bool:
        return self.reply.finish is not None and not self.reply.due

    def open(self) -> None:
        """Begin the reply with the tokens that its grammar forces."""
        self.reply.open()
        to_score = self.request.prompt[len(self.tokens) :]  # They go the way of forced tokens.
        self.reply.due.extendleft(
            OutputToken(token, TokenOrigin.FORCED, ReplyPart.PROMPT) for token in reversed(to_score)
        )
        if not self.is_scored:
            self._take_all()

    def advance(self, row: SamplingRow | None, result: SampleResult, guess: int | None) -> None:
        """Append the next token and any that need no logits of their own. A later row gives what this one cannot."""

        def choose(state: GrammarState | None) -> OutputToken:
            if row is None or row.state is not state:
                raise _NotSampledError
            token, wish, grammar = result.token, None, self.reply.grammar
            if grammar and state and token >= 0:
                if row.redirect:
                    token = grammar.resolve_redirect(
                        state, row.redirect.intent, token, result.ending, self.request.sampling.logit_bias
                    )
                if row.needs_wish and result.wish != token and not grammar.allows(state, result.wish):
                    wish = result.wish
            if token < 0:
                raise SamplingError("no token can follow: the logits are not finite, or no token spells the grammar")
            return OutputToken(token, TokenOrigin.DRAFTED if token == guess else TokenOrigin.SAMPLED, wish=wish)

        if not self.reply.due:
            with suppress(_NotSampledError):
                self.reply.extend(choose)
        if not self.is_scored:
            self._take_all()
        elif self.reply.due and (logprob := result.logprobs.get(self.reply.due[0].id)) is not None:
            token = self.reply.due.popleft()._replace(logprob=logprob, alternatives=result.alternatives)
            self._take(token._replace(rank=result.rank) if token.part == ReplyPart.PROMPT else token)

    def report(self) -> RequestOutput:
        """Hand over the tokens that have been added since the last report."""
        unreported, self.unreported = self.unreported, []
        finish = self.reply.finish if self.is_finished else None
        return RequestOutput(self.request.id, unreported, self.cached_tokens or 0, finish, self.reply.is_closed)

    def _take_all(self) -> None:
        while self.reply.due:
            self._take(self.reply.due.popleft())

    def _take(self, token: OutputToken) -> None:
        self.tokens.append(token.id)
        self.unreported.append(token)
