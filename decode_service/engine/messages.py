"""What passes between the API process and the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0  # All tokens, unless positive.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop_tokens: frozenset[int] = frozenset()
    top_logprobs: int | None = None  # None asks for no log-probabilities at all.


class Plan(NamedTuple):
    key: str
    snapshot: bytes


@dataclass(frozen=True)
class Request:
    """One choice. Its prompt and `max_tokens` together fit in the context, and so in the pool."""

    id: int
    prompt: list[int]
    sampling: Sampling
    plan: Plan | None = None
    choice: int = 0
    cache_salt: str = ""


@dataclass(frozen=True)
class Abort:
    id: int


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()


class Progress(NamedTuple):
    """What one step added to a request. A stop token, if there is one, comes last."""

    id: int
    tokens: list[Token]
    cached_tokens: int
    finish: Finish | None


class Failure(NamedTuple):
    id: int
    message: str


class Report(NamedTuple):
    """One step's results, and the state that it leaves."""

    events: list[Progress | Failure]
    computed_tokens: int
    preemptions: int
    running: int
    waiting: int
    pool_usage: float


@dataclass(frozen=True)
class Capacity:
    """`context` is the longest request. The others bound the pool, the requests in a step, and the rows in one."""

    context: int
    slots: int
    sequences: int = 64
    rows: int = 512
