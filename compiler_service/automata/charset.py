"""Represents sets of Unicode characters as sorted, separate, inclusive ranges. Surrogates are never members."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

from compiler_service import limits

CharSet = tuple[tuple[int, int], ...]

EVERYTHING: CharSet = ((0, 0xD7FF), (0xE000, 0x10FFFF))


def of(text: str) -> CharSet:
    """Return the set of a text's characters."""
    return union((ord(char), ord(char)) for char in text)


def union(ranges: Iterable[tuple[int, int]]) -> CharSet:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    return _within(merged, EVERYTHING)


def complement(chars: CharSet) -> CharSet:
    gaps = pairwise([(-1, -1), *chars, (0x110000, 0x110000)])
    return _within([(left[1] + 1, right[0] - 1) for left, right in gaps], EVERYTHING)


def intersection(left: CharSet, right: CharSet) -> CharSet:
    return complement(union(complement(left) + complement(right)))


def partition(sets: Sequence[CharSet]) -> dict[frozenset[int], CharSet]:
    """Split the sets into classes of characters that no set tells apart, keyed by the indexes of their sets."""
    changes: dict[int, set[int]] = defaultdict(set)
    for index, chars in enumerate(sets):
        for low, high in chars:
            changes[low] ^= {index}
            changes[high + 1] ^= {index}
    classes: dict[frozenset[int], list[tuple[int, int]]] = defaultdict(list)
    holders: frozenset[int] = frozenset()
    for start, end in pairwise(sorted(changes)):
        holders ^= changes[start]
        limits.spend(1 + len(holders) // 2)
        if holders:
            classes[holders].append((start, end - 1))
    return {holders: tuple(ranges) for holders, ranges in classes.items()}


def _within(ranges: Sequence[tuple[int, int]], windows: CharSet) -> CharSet:
    clipped = ((max(low, first), min(high, last)) for first, last in windows for low, high in ranges)
    return tuple((low, high) for low, high in clipped if low <= high)
