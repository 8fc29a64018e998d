"""The messages between a compiler and its decoders. Each is one ZeroMQ frame of msgpack."""

from typing import Annotated, Any, Literal

import msgpack
import zmq
import zmq.asyncio
from pydantic import Field, TypeAdapter

from shared.plan import Options, Source, Value, Version

PROTOCOL = 1
MAX_FRAME = 256 << 20


class Hello(Value):
    """A decoder's first message on each connection. `held` are the plan keys that it has on disk."""

    type: Literal["hello"] = "hello"
    protocol: int = PROTOCOL
    model: str
    revision: str
    vocabulary: bytes
    held: list[str]


class Welcome(Value):
    """Answers a hello. It is repeated while the link is quiet, which is how the compiler finds that a decoder left."""

    type: Literal["welcome"] = "welcome"


class Push(Value):
    """A subject's newest version under the default options. There is no snapshot if the decoder holds it."""

    type: Literal["push"] = "push"
    version: Version
    snapshot: bytes | None


class Ack(Value):
    type: Literal["ack"] = "ack"
    sequence: int


class Resolve(Value):
    type: Literal["resolve"] = "resolve"
    id: int = 0
    reference: str


class Resolved(Value):
    type: Literal["resolved"] = "resolved"
    id: int
    version: Version


class Compile(Value):
    """Asks for the snapshot of a registered version, or of an inline source whose references are resolved."""

    type: Literal["compile"] = "compile"
    id: int = 0
    grammar: Version | Source
    references: dict[str, Version] = Field(default_factory=dict)
    options: Options
    parts: dict[str, bytes] = Field(default_factory=dict)  # The snapshots that a frame joins, by plan key.


class Compiled(Value):
    type: Literal["compiled"] = "compiled"
    id: int
    snapshot: bytes


class Cancel(Value):
    """Nobody waits for the answer to this question any more."""

    type: Literal["cancel"] = "cancel"
    id: int


Reason = Literal["invalid_grammar", "grammar_not_found", "compiler_unavailable"]


class Refusal(Value):
    type: Literal["refusal"] = "refusal"
    id: int
    reason: Reason
    message: str


Message = Hello | Welcome | Push | Ack | Resolve | Resolved | Compile | Compiled | Cancel | Refusal
_ADAPTER: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])


def encode(message: Message) -> bytes:
    return msgpack.packb(message.model_dump())


def decode(frame: bytes) -> Message:
    """Raises `ValueError` on anything but a message."""
    return _ADAPTER.validate_python(msgpack.unpackb(frame))


def open_socket(kind: Any) -> zmq.asyncio.Socket:
    """A socket that notices a silent peer within seconds, and never makes its sender wait."""
    socket = zmq.asyncio.Context.instance().socket(kind)
    options = {zmq.LINGER: 0, zmq.SNDHWM: 0, zmq.RCVHWM: 0, zmq.MAXMSGSIZE: MAX_FRAME}
    for option, value in {**options, zmq.HEARTBEAT_IVL: 2_000, zmq.HEARTBEAT_TIMEOUT: 6_000}.items():
        socket.setsockopt(option, value)
    return socket
