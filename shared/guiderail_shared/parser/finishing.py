"""Finds a short text that takes a lexeme from where it is to where it can end."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from string import ascii_letters, digits, punctuation

import numpy as np

from guiderail_shared.grammar.automaton import ACCEPTS, DEAD, TICKS, Automaton, columns
from guiderail_shared.grammar.bounds import NO_SLACK, UNBOUNDED, fits
from guiderail_shared.grammar.rules import Lexeme
from guiderail_shared.jit import Bytes, Ints, int64, kernel
from guiderail_shared.parser.distinct import SPENT, Bans, Point, ends, steps

# Among equally short texts, the plainest is chosen.
PLAINEST_FIRST = list(dict.fromkeys([*f"{digits}{ascii_letters} {punctuation}".encode(), *range(256)]))
_RANKS = np.argsort(PLAINEST_FIRST).astype(np.int32)
_NO_LIMITS = NO_SLACK, 0, 0, UNBOUNDED


def padding_ranks(tokens: Sequence[bytes]) -> Ints:
    """Rank the bytes for filling a least length. Those with the longest run that is one token come first."""
    runs = {text[0]: len(text) for text in sorted((text for text in tokens if len(set(text)) == 1), key=len)}
    return np.argsort(sorted(PLAINEST_FIRST, key=lambda byte: -runs.get(byte, 0))).astype(np.int32)


def literal_endings(automaton: Automaton, start: int) -> Iterator[bytes]:
    """Yield all the texts that finish a set of literals, the shortest first."""
    paths = [(start, b"")]
    for state, text in paths:
        if text and automaton.flags[state] & ACCEPTS:
            yield text
        paths += ((target, text + bytes((byte,))) for byte, _, target in automaton.arcs(state))


def finish(
    lexeme: Lexeme, point: Point = (0, 0), read: bytes = b"", banned: Bans | None = None, padding: Ints = _RANKS
) -> bytes:
    """Return a short text that ends the lexeme: at least one byte, or none if the lexeme cannot go on.

    `read` is the text so far of a distinct lexeme or a multiple. A distinct lexeme avoids what is `banned`.
    """
    if lexeme.multiples:
        return min(lexeme.multiples.endings(read), key=len, default=read)[len(read) :]
    text = read
    conflicts = [conflict for conflict in banned.kinds if conflict.startswith(read)] if banned else []
    while banned and (conflicts := [conflict for conflict in conflicts if len(conflict) > len(text)]):
        if not (step := _least_used_step(lexeme, point, text, conflicts, banned)):
            return b""
        text, point = text + bytes(step[:1]), step[1]
        if ends(lexeme, point) and text not in banned.kinds:
            return text[len(read) :]
        conflicts = [conflict for conflict in conflicts if conflict.startswith(text)]
    bounds, automaton = lexeme.length, lexeme.automaton
    limits = (bounds.slack, bounds.loop, bounds.least - point[1], bounds.most - point[1]) if bounds else _NO_LIMITS
    distances = _distances(automaton)
    ranks = padding if limits[2] > 1 or distances[point[0]] > 2 else _RANKS
    return text[len(read) :] + _descend(automaton.words, distances, ranks, point[0], *limits).tobytes()


def _least_used_step(
    lexeme: Lexeme, point: Point, text: bytes, conflicts: list[bytes], banned: Bans
) -> tuple[int, Point] | None:
    """Choose the next byte: of those nearest to an end, the one that the fewest banned texts take.

    Spreading out keeps many distinct texts short: `a`, `b`, `c`, and not `a`, `aa`, `aaa`.
    """
    uses, distances = Counter(conflict[len(text)] for conflict in conflicts), _distances(lexeme.automaton)

    def is_open(byte: int, onward: Point) -> bool:
        ban = banned.kinds.get(text + bytes((byte,)))
        return not ban or (ban != SPENT and lexeme.automaton.continues(onward[0]))

    options = (step for step in steps(lexeme, point) if is_open(*step))
    return min(options, key=lambda step: (distances[step[1][0]], uses[step[0]], _RANKS[step[0]]), default=None)


@lru_cache(maxsize=256)
def _distances(automaton: Automaton) -> Ints:
    return _search_backwards(automaton.words)


@kernel()
def _search_backwards(automaton: Ints) -> Ints:
    """Compute for each state the fewest bytes to an accepting one."""
    flags, starts, _, _, targets = columns(automaton)
    sources, order = np.arange(len(flags)).repeat(starts[1:] - starts[:-1]), np.argsort(targets)
    firsts = np.searchsorted(targets[order], np.arange(len(flags) + 1))
    distances = np.where(flags & ACCEPTS, 0, UNBOUNDED).astype(np.int32)
    reached = list(np.flatnonzero(distances == 0))
    for state in reached:
        for source in sources[order[firsts[state] : firsts[state + 1]]]:
            if distances[source] == UNBOUNDED:
                distances[source] = distances[state] + 1
                reached.append(source)
    return distances


@kernel()
def _descend(
    automaton: Ints, distances: Ints, ranks: Ints, start: int, slack: Ints, loop: int, need: int, room: int
) -> Bytes:
    """Build an ending greedily, by the byte that leads nearest to acceptance and keeps the length possible."""
    flags = columns(automaton)[0]
    text, state = [np.uint8(0)][:0], int64(start)
    for _ in range((max(need, 0) + len(flags)) * len(flags) + 1):
        byte, state = _best_step(automaton, distances, ranks, state, slack, loop, need, room)
        if state == DEAD:
            break
        text.append(np.uint8(byte))
        if flags[state] & TICKS:
            need, room = need - 1, room - 1
        if flags[state] & ACCEPTS and need <= 0:
            return np.array(text, np.uint8)
    return np.zeros(0, np.uint8)


@kernel()
def _best_step(
    automaton: Ints, distances: Ints, ranks: Ints, state: int, slack: Ints, loop: int, need: int, room: int
) -> tuple[int, int]:
    flags, starts, lows, highs, targets = columns(automaton)
    best, step = UNBOUNDED, (0, int64(DEAD))
    for arc in range(starts[state], starts[state + 1]):
        target = int64(targets[arc])
        tick = 1 if flags[target] & TICKS else 0
        if not len(slack) or fits(slack, loop, target, need - tick, room - tick):
            byte = lows[arc] + ranks[lows[arc] : highs[arc] + 1].argmin()
            score = 256 * distances[target] + ranks[byte]
            if score < best:
                best, step = score, (byte, target)
    return step
