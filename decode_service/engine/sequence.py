"""Holds a request while it is inside the engine, and decides the samples that are not routine."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from decode_service.engine.cache.radix import Lease
from decode_service.engine.messages import EngineRequest, OutputToken, Owner, ReplyPart, RequestOutput, TokenOrigin
from decode_service.engine.sampling import Scores
from decode_service.engine.structured.reply import ReplyState
from guiderail_shared.jit import Ints
from guiderail_shared.matcher.intent import Intent
from guiderail_shared.matcher.states import GrammarState


class SamplingError(RuntimeError):
    """No token can be chosen."""


class _NotSampledError(Exception):
    """The reply has come to another state than the one that its row was sampled for."""


class Sample(NamedTuple):
    """What one row gave."""

    state: GrammarState | None  # Whose mask it was under.
    token: int  # Negative if none can follow.
    guess: int  # The token that was drafted in its place.
    intent: Intent | None  # If the mask was widened, what a banned token means,
    ending: int  # and the likeliest token that ends the value.
    wish: int | None  # The likeliest token under no mask, if that is reported.


@dataclass(eq=False)
class Sequence:
    """One choice: its prompt and reply so far as `tokens`, and the KV slots of those as its `lease`.

    Once it is decoding, its seat runs ahead of those and of `reply`, until `PersistentBatch` brings them up to date.
    """

    request: EngineRequest
    reply: ReplyState
    lease: Lease
    tokens: Ints = field(init=False)
    owner: Owner = field(init=False)
    seat: int | None = None
    is_decoding: bool = False
    decided: int = 0  # How many of its seat's tokens the reply has heard of.
    unreported: list[OutputToken] = field(default_factory=list)  # Those that it opened with, until its first sample.
    computed_in_all: int = 0  # Rows spent on its prompt, repeats after a preemption included.
    cached_tokens: int | None = None  # Known once its prompt has been scheduled.
    overtaken: int = 0  # By later arrivals, while it waited.
    arrival: int = 0  # Its number, in the order of arrival.

    def __post_init__(self) -> None:
        self.owner = self.request.owner

    @property
    def computed(self) -> int:
        """How many of its tokens have their keys and values in the pool, or in a step under way."""
        return len(self.lease.slots)

    @property
    def pending(self) -> int:
        """How many of its tokens have yet to go through the model."""
        return len(self.tokens) - len(self.lease.slots)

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
        known = self.request.prompt[: self.request.scored_from]
        for token in reversed(self.request.prompt[len(known) :]):  # Those to be scored go the way of forced tokens.
            self.reply.due.appendleft(OutputToken(token, TokenOrigin.FORCED, ReplyPart.PROMPT))
        self.unreported = self.take(Scores())
        self.tokens = np.array(known + [token.id for token in self.unreported], np.int32)

    def decide(self, sample: Sample | None) -> None:
        """Add a sample to the reply's due tokens, with all that it forces. A later row gives what this one cannot."""

        def choose(state: GrammarState | None) -> OutputToken:
            if sample is None or sample.state is not state:
                raise _NotSampledError
            token, wish, grammar = sample.token, None, self.reply.grammar
            if grammar and state and token >= 0:
                if sample.intent is not None:
                    bias = self.request.sampling.logit_bias
                    token = grammar.resolve_redirect(state, sample.intent, token, sample.ending, bias)
                if sample.wish is not None and sample.wish != token and not grammar.allows(state, sample.wish):
                    wish = sample.wish
            if token < 0:
                raise SamplingError("no token can follow: the logits are not finite, or no token spells the grammar")
            return OutputToken(token, TokenOrigin.DRAFTED if token == sample.guess else TokenOrigin.SAMPLED, wish=wish)

        with suppress(_NotSampledError):
            self.reply.extend(choose)

    def take(self, scores: Scores) -> list[OutputToken]:
        """Take the due tokens that can be reported: all, or if it is scored, the one that these scores are of."""
        due = self.reply.due
        if not self.is_scored:
            taken = list(due)
            due.clear()
            return taken
        if not due or (logprob := scores.logprobs.get(due[0].id)) is None:
            return []
        token = due.popleft()._replace(logprob=logprob, alternatives=scores.alternatives)
        return [token._replace(rank=scores.rank) if token.part == ReplyPart.PROMPT else token]

    def report(self) -> RequestOutput:
        """Hand over a reply that has finished without a step."""
        return RequestOutput(self.request.id, self.unreported, 0, self.reply.finish, self.reply.is_closed)
