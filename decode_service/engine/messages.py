"""The messages between the API process and the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import lru_cache
from itertools import product
from typing import Literal, NamedTuple, get_args

import numpy as np

from decode_service.config import Capacity

Mode = Literal["plain", "strict", "relaxed"]
MODES: tuple[Mode, ...] = get_args(Mode)


class FinishReason(StrEnum):
    STOP = auto()
    LENGTH = auto()


class TokenOrigin(StrEnum):
    """How a token came to be in a reply."""

    SAMPLED = auto()
    FORCED = auto()
    DRAFTED = auto()  # Sampled too, but guessed beforehand.


class ReplyPart(StrEnum):
    """The part of a reply that a token is in. They come in this order, but marks surround the reasoning."""

    PROMPT = auto()  # Reported only for its log-probability.
    MARK = auto()
    REASONING = auto()
    STRUCTURE = auto()
    CLOSING = auto()
    PROSE = auto()
    STOP = auto()


# A token's origin and part are its *kind*, and a token with its kind is one number, its *code*.
_KINDS = tuple(product(TokenOrigin, ReplyPart))
_KIND_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}
KIND_BITS = len(_KINDS).bit_length()

# How a request stands: its reason to finish, and whether it was closed.
FINISHES = ((None, False), *product(FinishReason, (False, True)))


def kind_of(origin: TokenOrigin, part: ReplyPart) -> int:
    """Pack an origin and a part. The kinds of two origins lie equally far apart for every part."""
    return _KIND_NUMBERS[origin, part]


@dataclass(frozen=True)
class SamplingParams:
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


class KeyedSnapshot(NamedTuple):
    """A snapshot's bytes, and the key under which it is cached."""

    key: str
    data: bytes


class ReasoningParams(NamedTuple):
    """The tokens around a model's thoughts, and how many it may spend on them."""

    start: int | None  # The token with which the model may begin to think. None if its prompt has done so.
    ending: tuple[int, ...]  # The token with which it stops, and any that always follow.
    budget: int
    after_start: tuple[int, ...] = ()  # Those that always follow `start`, and are no part of the thought.


class Owner(NamedTuple):
    """The API key and the API request that a sequence belongs to. Fair shares are counted by both."""

    caller: str
    group: int


@dataclass(frozen=True)
class EngineRequest:
    """One choice to generate. Its prompt and `max_tokens` together fit in the context, and so in the pool."""

    id: int
    prompt: list[int]
    sampling: SamplingParams
    snapshot: KeyedSnapshot | None = None
    choice: int = 0
    cache_salt: str = ""
    group: int | None = None  # The same for all choices of one API request.
    mode: Mode = "plain"
    closes: bool = False  # Whether it must end validly. The snapshot's shortest reply then fits in `max_tokens`.
    has_prose: bool = False  # Whether free text may follow the structure.
    reasoning: ReasoningParams | None = None
    scored_from: int | None = None  # The first token of the prompt whose log-probability is reported.
    reports_wishes: bool = False  # Whether its tokens say what the model wanted in their place.
    caller: str = ""  # Stands for its API key.
    adapter: int = 0  # The number of its LoRA adapter, if it has one. Its salt is then that adapter's alone.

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


class OutputToken(NamedTuple):
    """A token of a reply, with all that is reported of it."""

    id: int
    origin: TokenOrigin = TokenOrigin.SAMPLED
    part: ReplyPart = ReplyPart.PROSE
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
    wish: int | None = None  # The model's likeliest token, if the grammar banned that.
    rank: int | None = None  # Of a prompt's token among all that the model could have put there. The likeliest is 1.

    @property
    def kind(self) -> int:
        return _KIND_NUMBERS[self.origin, self.part]

    @property
    def code(self) -> int:
        return self.id << KIND_BITS | self.kind

    @property
    def is_detailed(self) -> bool:
        """Whether it has more to report than its code holds."""
        return self.logprob is not None or self.wish is not None


@lru_cache(maxsize=1 << 16)
def _token_of(code: int) -> OutputToken:
    return OutputToken(code >> KIND_BITS, *_KINDS[code % (1 << KIND_BITS)])


class RequestOutput(NamedTuple):
    """What one step added to a request."""

    id: int
    tokens: list[OutputToken]
    cached_tokens: int
    finish: FinishReason | None
    is_closed: bool


class RequestFailure(NamedTuple):
    id: int
    message: str


class PackedOutputs(NamedTuple):
    """The outputs of a step's requests as one array, which costs the engine nothing for each token to send."""

    # In 64 bits. For each request: its id, its cached tokens, its index in `FINISHES`, a count, and so many codes.
    numbers: bytes
    details: Mapping[int, Mapping[int, OutputToken]]  # The detailed tokens, by request and by index among its own.

    def unpack(self, index: int, count: int) -> list[RequestOutput]:
        """List the outputs of the requests whose id leaves `index` when divided by `count`."""
        numbers, outputs, end = np.frombuffer(self.numbers, np.int64).tolist(), [], 0
        while end < len(numbers):
            request, cached, finish, length = numbers[end : (start := end + 4)]
            end = start + length
            if request % count == index:
                tokens = list(map(_token_of, numbers[start:end]))
                if request in self.details:
                    tokens = [self.details[request].get(place, token) for place, token in enumerate(tokens)]
                outputs.append(RequestOutput(request, tokens, cached, *FINISHES[finish]))
        return outputs


class StepOutput(NamedTuple):
    """One step's results, and the state that it leaves."""

    packed: list[PackedOutputs]  # For each pass that was settled. There are two when the engine stops running ahead.
    unpacked: list[RequestOutput | RequestFailure]  # Failures, and replies that needed no step.
    counts: dict[str, int]  # By the names that `Metrics.count_step` reads.
    running: int
    waiting: int
    pool_usage: float
    grammar_bytes: int
    receiver: tuple[int, int] = (0, 1)  # See `share`.

    @property
    def events(self) -> list[RequestOutput | RequestFailure]:
        """What has happened to each request. It is unpacked anew on each use."""
        index, count = self.receiver
        outputs = (output for packed in self.packed for output in packed.unpack(index, count))
        return [*outputs, *(event for event in self.unpacked if event.id % count == index)]

    def share(self, index: int, count: int) -> "StepOutput":
        """Leave only the events of the requests whose id leaves `index` when divided by `count`."""
        return self._replace(receiver=(index, count))


class EngineReady(NamedTuple):
    """Says that the engine has started."""

    capacity: Capacity
    description: str  # Of what the model runs on.
    adaptable: Mapping[str, tuple[int, int]] = {}  # The outputs and inputs of each module that an adapter may change.
