"""Gives special tokens a place among bytes. In *marked* bytes, such a token is its name between two `SPECIAL_MARK`s."""

from collections.abc import Iterator
from functools import lru_cache

from guiderail_shared.grammar.syntax import split_at_tokens
from guiderail_shared.tokens.vocabulary import SPECIAL_MARK, Vocabulary


@lru_cache(maxsize=8)
def special_token_names(vocabulary: Vocabulary) -> tuple[str, ...]:
    return tuple(name for name, token in vocabulary.named.items() if not vocabulary.tokens[token])


def split_special_tokens(text: str, vocabulary: Vocabulary) -> Iterator[tuple[str, bool]]:
    """Split a text at the names of special tokens. Yield each piece, with whether it is such a name."""
    return split_at_tokens(text, special_token_names(vocabulary))


def marked_text(text: str, tokens: tuple[str, ...]) -> bytes:
    """Return the bytes that `marked_token` gives for a text, in which `tokens` are the names of special ones."""
    parts = split_at_tokens(text, tokens)
    return b"".join(
        SPECIAL_MARK + part.encode() + SPECIAL_MARK if is_token else part.encode() for part, is_token in parts
    )


def marked_token(token: int, vocabulary: Vocabulary) -> bytes:
    """Return a token's bytes or, for a special token, its name between two `SPECIAL_MARK`s."""
    return vocabulary.tokens[token] or SPECIAL_MARK + vocabulary.names.get(token, "").encode() + SPECIAL_MARK


def unmarked(read: bytes) -> bytes:
    """Turn marked bytes into plain text, in which a special token stands as its name."""
    return read.replace(SPECIAL_MARK, b"")
