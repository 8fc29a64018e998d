"""Resolves the names by which a grammar means a token, or a set of tokens.

`<think>` is an added token. `<[7]>` and `<[7,9-12]>` are tokens by number, and `<[*]>` is any. `!<think>`, `!<[7]>` and
`<[^7]>` are any but those. A set of several never holds a stop token, which would end the reply before its text is
complete.
"""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from guiderail_shared.jit import Ints
from guiderail_shared.tokens.vocabulary import Vocabulary

_NUMBERS = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


class TokenSet(NamedTuple):
    """A name taken apart: an added token or ranges of ids, or all tokens but those."""

    added: str  # The name of an added token, if it has no ranges.
    ranges: tuple[range, ...]
    is_negated: bool

    @classmethod
    def parse(cls, name: str) -> "TokenSet":
        """Take a name apart. Raises `ValueError` if its list of numbers is malformed."""
        is_negated, plain = name.startswith("!<"), name.removeprefix("!")
        if not (plain.startswith("<[") and plain.endswith("]>")):
            return cls(plain if is_negated else name, (), is_negated)
        if plain == "<[*]>":
            return cls("", (), not is_negated)
        found = [_NUMBERS.fullmatch(part) for part in plain[2:-2].removeprefix("^").split(",")]
        ranges = tuple(range(int(one[1]), int(one[2] or one[1]) + 1) if one else range(0) for one in found)
        if not all(ranges):
            raise ValueError(f"{name} is not a list of token numbers and rising ranges, such as <[7,9-12]>")
        return cls("", ranges, is_negated != plain.startswith("<[^"))


def is_added_token(name: str) -> bool:
    """Tell whether the name is a token's own text, and so says something without a vocabulary."""
    return not name.startswith(("<[", "!<"))


@lru_cache(maxsize=64)
def members(vocabulary: Vocabulary, name: str) -> Ints:
    """Return the ids that a name means, in order.

    Raises `ValueError` if there is none, or if the name has one that the vocabulary lacks.
    """
    added, ranges, is_negated = TokenSet.parse(name)
    if added and added not in vocabulary.named:
        raise ValueError(f"has no added token {added}")
    held = np.zeros(len(vocabulary), np.bool_)
    for numbers in [range(vocabulary.named[added], vocabulary.named[added] + 1)] if added else ranges:
        if numbers.stop > len(vocabulary):
            raise ValueError(f"has no token {numbers[-1]}, since its last is {len(vocabulary) - 1}")
        held[numbers.start : numbers.stop] = True
    if is_negated or held.sum() > 1:
        held = (held ^ is_negated) & _usable(vocabulary)
    if not held.any():
        raise ValueError(f"has no token that {name} allows")
    return np.flatnonzero(held).astype(np.int32)


def holds(vocabulary: Vocabulary, name: str, token: int) -> bool:
    """Tell whether a token is among those that a name means."""
    if name in vocabulary.named:
        return vocabulary.named[name] == token
    tokens = members(vocabulary, name)
    return bool(tokens[min(int(tokens.searchsorted(token)), len(tokens) - 1)] == token)


def plainest(vocabulary: Vocabulary, name: str) -> int:
    """Choose the token to write where any of a set will do: its first of letters or digits, if it has one."""
    if name in vocabulary.named:
        return vocabulary.named[name]
    tokens = members(vocabulary, name)
    return int(next((token for token in tokens if vocabulary.tokens[token].isalnum()), tokens[0]))


def lacking(vocabulary: Vocabulary, names: frozenset[str]) -> str:
    """Say what the vocabulary lacks for these names, as the end of a sentence about it. It is empty if nothing."""
    try:
        for name in sorted(names - vocabulary.named.keys()):
            members(vocabulary, name)
    except ValueError as error:
        return str(error)
    return ""


@lru_cache(maxsize=4)
def _usable(vocabulary: Vocabulary) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
    usable = np.fromiter(map(bool, vocabulary.tokens), np.bool_)
    usable[list(vocabulary.names)] = True
    usable[list(vocabulary.stop_tokens)] = False
    return usable
