"""The exact bytes of each token, and which tokens end a reply.

Special tokens and stop tokens have no bytes, so they can never pass as text.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import msgpack

# Stands for a special token among bytes, or on both sides of its name. No UTF-8 has this byte.
SPECIAL_MARK = b"\xff"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """A model's tokens as bytes.

    `tokens[t]` is the text of token `t`. `named` maps a tokenizer's added tokens, such as `</think>`, to ids.
    """

    def __init__(
        self, tokens: Sequence[bytes], stop_tokens: Iterable[int], named: Mapping[str, int] | None = None
    ) -> None:
        self.stop_tokens = frozenset(stop_tokens)
        self.named = dict(sorted((named or {}).items()))
        self.names = {token: name for name, token in self.named.items()}
        if not self.stop_tokens:
            raise ValueError("the vocabulary has no end-of-text token")
        if not all(0 <= token < len(tokens) for token in (*self.stop_tokens, *self.named.values())):
            raise ValueError("a stop token or a named token lies outside the vocabulary")
        self.tokens = tuple(b"" if token in self.stop_tokens else text for token, text in enumerate(tokens))
        self._packed: bytes = msgpack.packb([self.tokens, sorted(self.stop_tokens), self.named])
        self.fingerprint = hashlib.sha256(self._packed).hexdigest()

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, stop_tokens: Iterable[int] = ()) -> Self:
        """Read a transformers tokenizer. Replies end at its end-of-text token and at any of `stop_tokens`."""
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} is not backed by a tokenizer.json")
        backend = tokenizer.backend_tokenizer
        spell = _speller(json.loads(backend.to_str())["decoder"])
        ids: dict[str, int] = backend.get_vocab(with_added_tokens=True)
        added = backend.get_added_tokens_decoder()
        tokens = [b""] * (max(ids.values()) + 1)
        for piece, token in ids.items():
            if token not in added:
                tokens[token] = spell(piece)
            elif not added[token].special:
                tokens[token] = tokenizer.decode([token]).encode() or spell(piece)
        for token in tokenizer.all_special_ids:
            tokens[token] = b""
        stops = {tokenizer.eos_token_id, *stop_tokens} - {None}
        return cls(tokens, stops, {entry.content: token for token, entry in added.items()})

    def to_bytes(self) -> bytes:
        return self._packed

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        match msgpack.unpackb(data):
            case [list(tokens), list(stops), dict(named)] if all(type(text) is bytes for text in tokens) and all(
                type(token) is int for token in (*stops, *named.values())
            ):
                return cls(tokens, stops, named)
        raise ValueError("these bytes are not a vocabulary")


def _speller(decoder: dict[str, Any] | None) -> Callable[[str], bytes]:
    """Return a function that turns a piece of tokenizer.json into bytes, as its decoder would in mid-text."""
    steps = {step["type"]: step for step in decoder.get("decoders", [decoder])} if decoder else {}
    if "ByteLevel" in steps:
        alphabet = byte_alphabet()
        return lambda piece: b"".join(alphabet.get(char) or char.encode() for char in piece)
    if not steps.keys() & {"Metaspace", "Replace", "ByteFallback"}:
        raise ValueError("the tokenizer is neither byte-level BPE nor SentencePiece")
    space = steps.get("Metaspace", {}).get("replacement", "\u2581")

    def spell(piece: str) -> bytes:
        byte = _BYTE_TOKEN.fullmatch(piece) if "ByteFallback" in steps else None
        return bytes.fromhex(byte[1]) if byte else piece.replace(space, " ").encode()

    return spell


def byte_alphabet() -> dict[str, bytes]:
    """Map the characters of byte-level BPE to their bytes.

    A visible Latin-1 byte is written as itself, and the others, in order, from U+0100 on.
    """
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(point): bytes([byte]) for point, byte in (*zip(visible, visible, strict=True), *enumerate(hidden, 256))}
