"""What passes between the API process and the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Literal, NamedTuple, get_args

Mode = Literal["plain", "strict", "relaxed"]
MODES: tuple[Mode, ...] = get_args(Mode)


class Finish(StrEnum):
    STOP = auto()
    LENGTH = auto()


class Origin(StrEnum):
    SAMPLED = auto()
    FORCED = auto()
    DRAFTED = auto()  # Sampled too, but guessed beforehand.


class Part(StrEnum):
    """Of a reply. They come in this order, except that marks stand on both sides of the reasoning."""

    PROMPT = auto()  # Reported only for its log-probability.
    MARK = auto()
    REASONING = auto()
    STRUCTURE = auto()
    CLOSING = auto()
    PROSE = auto()
    STOP = auto()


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


class Reasoning(NamedTuple):
    start: int | None  # The token with which the model may begin to think. None if its prompt has done so.
    ending: tuple[int, ...]  # The token with which it stops, and any that always follow.
    budget: int


class Owner(NamedTuple):
    """An API request, as the engine tells it from others when it shares things out."""

    caller: str
    group: int


@dataclass(frozen=True)
class Request:
    """One choice. Its prompt and `max_tokens` together fit in the context, and so in the pool."""

    id: int
    prompt: list[int]
    sampling: Sampling
    plan: Plan | None = None
    choice: int = 0
    cache_salt: str = ""
    group: int | None = None  # The same for all choices of one API request.
    mode: Mode = "plain"
    closes: bool = False  # Whether it must end validly. The snapshot's shortest reply then fits in `max_tokens`.
    has_prose: bool = False  # Whether free text may follow the structure.
    reasoning: Reasoning | None = None
    scored_from: int | None = None  # The first token of the prompt whose log-probability is reported.
    reports_wishes: bool = False  # Whether its tokens say what the model wanted in their place.
    caller: str = ""  # Stands for its API key.

    @property
    def owner(self) -> Owner:
        return Owner(self.caller, ~self.id if self.group is None else self.group)


@dataclass(frozen=True)
class Abort:
    id: int


@dataclass(frozen=True)
class Pause:
    """Stops or resumes all the choices of an API request. While paused, they hold no place and no slots."""

    owner: Owner
    is_paused: bool


class Token(NamedTuple):
    id: int
    origin: Origin = Origin.SAMPLED
    part: Part = Part.PROSE
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
    wish: int | None = None  # The model's likeliest token, if the grammar banned that.
    rank: int | None = None  # Of a prompt's token among all that the model could have put there. The likeliest is 1.


class Progress(NamedTuple):
    """What one step added to a request."""

    id: int
    tokens: list[Token]
    cached_tokens: int
    finish: Finish | None
    is_closed: bool


class Failure(NamedTuple):
    id: int
    message: str


class Report(NamedTuple):
    """One step's results, and the state that it leaves."""

    events: list[Progress | Failure]
    counts: dict[str, int]  # By the names that `Metrics.count_step` reads.
    running: int
    waiting: int
    pool_usage: float
    grammar_bytes: int


@dataclass(frozen=True)
class Limits:
    """The capacity that an operator asks for. None leaves a figure to the model and the device."""

    context: int | None = None
    sequences: int | None = None
    rows: int | None = None
    pool_bytes: int | None = None
    memory_share: float = 0.9  # Of a GPU. It sizes the pool, unless `pool_bytes` does.
    grammar_bytes: int = 512 << 20


@dataclass(frozen=True)
class Hardware:
    kernels: str = "auto"  # Or numba, triton or torch.
    dtype: str = "auto"  # Or the name of a float type in torch.
    ranks: int = 1


@dataclass(frozen=True)
class Capacity:
    """`context` is the longest request. The others bound the pool, a step's requests and rows, and grammar caches."""

    context: int
    slots: int
    sequences: int = 64
    rows: int = 512
    grammar_bytes: int = 512 << 20  # Half is for states and masks. Plans take a quarter in each of the two processes.


@dataclass(frozen=True)
class Mechanisms:
    """Each can be switched off, to measure what it contributes."""

    prefix_caching: bool = True
    shared_attention: bool = True
    jump_forward: bool = True
    drafts: bool = True
    cuda_graphs: bool = True
    overlap: bool = True
    overlapped_all_reduce: bool = False


class Ready(NamedTuple):
    capacity: Capacity
    description: str  # Of what the model runs on.
