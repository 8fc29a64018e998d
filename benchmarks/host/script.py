"""What the stand-in model writes: a reply for each known prompt, as flat arrays that its kernels follow.

The model's state at a slot is a hash of the tokens so far, and a *place* in the replies' bytes. The state follows from
that of the slot before, so a reply comes out right only if the prompt's tokens and the row's page table are right.
This module imports nothing of the service, since it is loaded into other checkouts too.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_LOST = 0  # The place of a context that has left its reply, or has not reached one. The model wants to stop there.
_MULTIPLIER = 6364136223846793005


def _kernel(function: _Function) -> _Function:
    return cast(_Function, numba.njit(cache=True)(function))


class Script(NamedTuple):
    prompts: Array  # Their hashes, in order.
    beginnings: Array  # The place of each one's reply.
    text: Array  # A byte for each place. A zero ends a reply.
    wishes: Array  # The token that the model wants at each place.
    spellings: Array  # The bytes of every token, end to end.
    offsets: Array  # Where each token's begin.
    shorter: Array  # For each token, the longest other that it starts with, or -1.

    @classmethod
    def of(
        cls, prompts: Sequence[list[int]], replies: Sequence[list[int]], vocabulary: Sequence[bytes], stop: int
    ) -> Self:
        """Lay out the replies. From the middle of a token, the model wants as much of its rest as one token holds."""
        ids = {text: token for token, text in enumerate(vocabulary) if text}

        def longest_start(text: bytes) -> int:
            return next((ids[text[:end]] for end in range(len(text), 0, -1) if text[:end] in ids), -1)

        @cache
        def wishes_within(token: int) -> list[int]:
            return [longest_start(vocabulary[token][start:]) for start in range(len(vocabulary[token]))]

        texts = [b"".join(vocabulary[token] for token in reply) + b"\0" for reply in [[], *replies]]
        wishes = chain.from_iterable(chain(*map(wishes_within, reply), [stop]) for reply in [[], *replies])
        hashes = np.array([_hash(np.array(prompt, np.int32)) for prompt in prompts], np.int64)
        order = hashes.argsort()
        return cls(
            prompts=hashes[order],
            beginnings=np.array([*accumulate(map(len, texts))], np.int32)[order],
            text=np.frombuffer(b"".join(texts), np.uint8),
            wishes=np.fromiter(wishes, np.int32),
            spellings=np.frombuffer(b"".join(vocabulary), np.uint8),
            offsets=np.array([*accumulate(map(len, vocabulary), initial=0)], np.int32),
            shorter=np.array([longest_start(text[:-1]) for text in vocabulary], np.int32),
        )

    def save(self, path: Path) -> None:
        np.savez(path, *self)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(*arrays.values())


@_kernel
def advance(
    script: Script, states: Array, tokens: Array, positions: Array, slots: Array, table: Array, starts: Array
) -> Array:
    """Store each row's hash and place in `states`, at its slot, and return the rows' places."""
    places = np.zeros(len(tokens), np.float32)
    for row in np.argsort(positions):  # A row may read a slot that another request fills in this pass.
        if starts[row] < 0:
            continue
        hashed, place, token = 0, _LOST, tokens[row]
        if positions[row]:
            hashed, place = states[table[starts[row] + positions[row] - 1]]
        hashed = (hashed + token + 1) * _MULTIPLIER
        if place == _LOST:
            index = min(np.searchsorted(script.prompts, hashed), len(script.prompts) - 1)
            place = script.beginnings[index] if script.prompts[index] == hashed else _LOST
        else:
            for byte in script.spellings[script.offsets[token] : script.offsets[token + 1]]:
                place = place + 1 if place != _LOST and byte and byte == script.text[place] else _LOST
        states[slots[row], 0], states[slots[row], 1], places[row] = hashed, place, place
    return places


@_kernel
def choose(script: Script, places: Array, masks: Array, mask_rows: Array) -> Array:
    """Return each row's likeliest token under each of its masks, and last under none, as `[mask, row]`."""
    rows, count = mask_rows.shape
    chosen = np.empty((count + 1, rows), np.int32)
    for row in range(rows):
        wish = chosen[count, row] = script.wishes[int(places[row])]
        for which in range(count):
            mask = mask_rows[row, which]
            chosen[which, row] = _nearest(script.shorter, wish, masks[mask]) if mask >= 0 else -1 if which else wish
    return chosen


@_kernel
def _nearest(shorter: Array, token: int, mask: Array) -> int:
    """Return the longest start of a token that a mask allows, or else the first token that it allows, or else -1."""
    while token >= 0:
        if mask[token >> 5] >> (token & 31) & 1:
            return token
        token = shorter[token]
    for word in range(len(mask)):
        if mask[word]:
            for bit in range(32):
                if mask[word] >> bit & 1:
                    return 32 * word + bit
    return -1


@_kernel
def _hash(tokens: Array) -> int:
    hashed = 0
    for token in tokens:
        hashed = (hashed + token + 1) * _MULTIPLIER
    return hashed
