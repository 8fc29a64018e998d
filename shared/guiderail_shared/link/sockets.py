"""The link's ZeroMQ sockets, and its CURVE keys. Both ends derive their key pairs from one shared secret."""

import hashlib
from typing import NamedTuple, Self

import zmq
import zmq.asyncio
from zmq.utils import z85

from guiderail_shared.link import wire


class Keys(NamedTuple):
    """One end's CURVE key pair, in Z85."""

    public: bytes
    secret: bytes

    @classmethod
    def of(cls, link_key: str, role: str) -> Self:
        salt, phrase = f"guiderail {role}".encode(), link_key.encode(errors="backslashreplace")
        secret = z85.encode(hashlib.pbkdf2_hmac("sha256", phrase, salt, 100_000))
        return cls(zmq.curve_public(secret), secret)


class Curve(NamedTuple):
    """The key pairs of both ends of the link."""

    compiler: Keys
    decoder: Keys

    @classmethod
    def of(cls, link_key: str | None) -> Self | None:
        """Derive both pairs from the shared secret. Return None if there is no secret."""
        return cls(Keys.of(link_key, "compiler"), Keys.of(link_key, "decoder")) if link_key else None


def open_socket(
    kind: int, curve: Curve | None = None, context: zmq.asyncio.Context | None = None
) -> zmq.asyncio.Socket:
    """Open the compiler's ROUTER or a decoder's DEALER.

    It notices a silent peer soon, and never makes its sender wait.
    """
    socket = (context or zmq.asyncio.Context.instance()).socket(kind)
    # ZeroMQ hangs up on a longer frame without saying why, so one that is only somewhat too long is let through.
    options = {zmq.LINGER: 0, zmq.SNDHWM: 0, zmq.RCVHWM: 0, zmq.MAXMSGSIZE: 2 * wire.MAX_FRAME}
    for option, value in {**options, zmq.HEARTBEAT_IVL: 2_000, zmq.HEARTBEAT_TIMEOUT: 6_000}.items():
        socket.setsockopt(option, value)
    if curve and kind == zmq.ROUTER:
        socket.curve_server = True
        socket.curve_publickey, socket.curve_secretkey = curve.compiler
    elif curve:
        socket.curve_serverkey = curve.compiler.public
        socket.curve_publickey, socket.curve_secretkey = curve.decoder
    return socket


REFUSED = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH


def close(socket: zmq.asyncio.Socket, monitor: zmq.asyncio.Socket) -> None:
    socket.disable_monitor()
    monitor.close(linger=0)
    socket.close()
