"""The messages between a compiler and its decoders. Each is one ZeroMQ frame of msgpack."""

import logging
from collections.abc import Sequence
from typing import Annotated, Literal

import msgpack
from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from guiderail_shared.grammar.snapshot import verify_checksum
from guiderail_shared.grammar.source import Binding, CompileOptions, Digest, FrozenModel, Source, Version

PROTOCOL = 1
MAX_FRAME = 128 << 20
_log = logging.getLogger(__name__)


def _sealed(snapshot: bytes) -> bytes:
    verify_checksum(snapshot)
    return snapshot


_Name = Annotated[str, Field(max_length=4_096, pattern=r"^[^\x00]*$")]
_Sequence = Annotated[int, Field(ge=0, lt=2**63)]


class Hello(FrozenModel):
    """A decoder's first message on each connection. It `held` these schemas' snapshots under its `options`."""

    type: Literal["hello"] = "hello"
    protocol: int = PROTOCOL
    id: _Name
    model: _Name
    revision: _Name
    vocabulary: bytes
    held: list[Digest]
    options: CompileOptions = CompileOptions()


class Welcome(FrozenModel):
    """Answers a hello. It is repeated while the link is quiet, which is how the compiler finds that a decoder left."""

    type: Literal["welcome"] = "welcome"


class Changes(FrozenModel):
    """Gives the bindings that changed up to `sequence`. If it `is_whole`, no other reference names anything."""

    type: Literal["changes"] = "changes"
    sequence: _Sequence
    is_whole: bool
    bindings: list[Binding]


class Ack(FrozenModel):
    """Tells the compiler that a decoder has applied the changes up to `sequence`."""

    type: Literal["ack"] = "ack"
    sequence: _Sequence


class Push(FrozenModel):
    """Gives a decoder a schema's snapshot, under the options of its hello."""

    type: Literal["push"] = "push"
    digest: Digest
    snapshot: Annotated[bytes, AfterValidator(_sealed)]


class Holding(FrozenModel):
    """Acknowledges a push, or tells of snapshots that a decoder has gained or dropped by itself."""

    type: Literal["holding"] = "holding"
    digests: list[Digest]
    is_held: bool


class Resolve(FrozenModel):
    """Asks which version a reference names."""

    type: Literal["resolve"] = "resolve"
    id: int = 0
    reference: str


class Resolved(FrozenModel):
    type: Literal["resolved"] = "resolved"
    id: int
    binding: Binding


class Compile(FrozenModel):
    """Asks for the snapshot of a registered version, or of an inline source whose references are resolved."""

    type: Literal["compile"] = "compile"
    id: int = 0
    request_id: str | None = None
    caller: _Name = ""  # Stands for the API key that asks. Keys take turns at the compile workers.
    grammar: Version | Source
    references: dict[str, Version] = Field(default_factory=dict)
    options: CompileOptions
    parts: dict[str, bytes] = Field(default_factory=dict)  # The snapshots that a frame joins, by snapshot key.


class Compiled(FrozenModel):
    type: Literal["compiled"] = "compiled"
    id: int
    snapshot: bytes


class Cancel(FrozenModel):
    """Withdraws a question whose answer nobody waits for any more."""

    type: Literal["cancel"] = "cancel"
    id: int


Reason = Literal["invalid_grammar", "grammar_not_found", "compiler_unavailable"]


class Refusal(FrozenModel):
    """Answers a question with the reason why it failed."""

    type: Literal["refusal"] = "refusal"
    id: int
    reason: Reason
    message: str


Message = Hello | Welcome | Changes | Ack | Push | Holding | Resolve | Resolved | Compile | Compiled | Cancel | Refusal
_ADAPTER: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


def encode(message: Message) -> bytes:
    return msgpack.packb(message.model_dump())


def decode(frames: Sequence[bytes]) -> Message | None:
    """Parse a message. Anything else is logged, without its content, and gives None."""
    size = sum(map(len, frames))
    try:
        if size > MAX_FRAME:
            raise ValueError(f"it is past the limit of {MAX_FRAME} bytes")
        if len(frames) != 1:
            raise ValueError(f"it has {len(frames)} parts")
        return _ADAPTER.validate_python(msgpack.unpackb(frames[0]))
    except ValidationError:
        drop(f"its {size} bytes are not a valid message")
    except ValueError as error:
        drop(str(error) or "it is not msgpack")
    return None


def drop(reason: str) -> None:
    """Log why a ZeroMQ frame was ignored."""
    _log.warning("dropped a frame from the link: %s", reason)
