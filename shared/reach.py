"""Where tokens go when a lexeme reads them: the part of a mask that needs no parser.

From a set of trie nodes, a lexeme in some state reaches the tokens that stay inside it, and the nodes where it can end
with the rest of a token left over. The next lexeme starts from those nodes. Results are keyed by the automaton's
content, so a string, a number or a comma is walked once for all grammars.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from shared.automaton import ACCEPTS, TICKS, columns
from shared.bounds import UNBOUNDED, fits
from shared.grammar import Lexeme
from shared.jit import Bits, Bytes, Ints, kernel
from shared.trie import BYTE, CHILDREN, DEPTH, FIRST, OWN_END, Trie

_NO_SLACK = np.zeros((0, 0), np.int32)
_NO_SLACK.flags.writeable = False
_BYTES_PER_ENTRY = 500

Situation = tuple[bytes, int, int, int]  # automaton digest, state, length needed, room left


@dataclass(frozen=True, eq=False, slots=True)
class Frontier:
    """Trie nodes that have children, and the bytes of those children as a bit set."""

    nodes: Ints
    next_bytes: int


@dataclass(frozen=True, eq=False, slots=True)
class Reach:
    """The tokens inside a lexeme, as a list of ids or, when that is smaller, as mask words; and where it can end."""

    inside: Ints | Bits
    exits: Frontier | None


class Reaches:
    """The reaches over one vocabulary. `size` estimates their bytes."""

    def __init__(self, trie: Trie, words: int) -> None:
        self.size = 0
        self.root = Frontier(np.zeros(1, np.int32), (1 << 256) - 1)
        self._trie = trie
        self._words = words
        self._frontiers: dict[bytes, Frontier] = {}
        self._reaches: dict[tuple[Situation, Frontier, tuple[int, ...]], Reach] = {}
        self._endings: dict[tuple[Situation, Frontier], dict[bytes, list[int]]] = {}

    def situation(self, lexeme: Lexeme, state: int, length: int) -> Situation:
        """All that decides which tokens a lexeme can read next."""
        if lexeme.length is None:
            return lexeme.automaton.digest, state, 0, UNBOUNDED
        return lexeme.automaton.digest, state, *lexeme.length.outlook(length, self._trie.depth)

    def reach(self, lexeme: Lexeme, situation: Situation, start: Frontier, shunned: tuple[int, ...] = ()) -> Reach:
        """Walk from `start`, entering none of the `shunned` nodes."""
        key = situation, start, shunned
        reach = self._reaches.get(key)
        if reach is None:
            tokens, exits, _ = self._walk(lexeme, situation, start, shunned)
            inside = tokens if len(tokens) < self._words else self.union([Reach(tokens, None)])
            reach = self._reaches[key] = self._reach(inside, exits)
        return reach

    def endings(self, lexeme: Lexeme, situation: Situation, start: Frontier) -> dict[bytes, list[int]]:
        """The texts with which a token can finish the lexeme, and the nodes where it does."""
        endings = self._endings.get((situation, start))
        if endings is None:
            endings = {}
            _, exits, skipped = self._walk(lexeme, situation, start, ())
            for node, skip in zip(exits.tolist(), skipped.tolist(), strict=True):
                endings.setdefault(self._trie.text(node)[skip:], []).append(node)
            self._endings[situation, start] = endings
            self.size += _BYTES_PER_ENTRY + 200 * len(exits)
        return endings

    def adopt(self, situation: Situation, inside: Bits, exits: Ints) -> None:
        """Take a reach from the root that was computed elsewhere."""
        if len(inside) != self._words or not ((exits >= 0) & (exits < len(self._trie))).all():
            raise ValueError("a warm mask does not fit the vocabulary")
        if (situation, self.root, ()) not in self._reaches:
            self._reaches[situation, self.root, ()] = self._reach(inside, exits.copy())

    def union(self, reaches: Iterable[Reach]) -> Bits:
        bits = np.zeros(self._words, np.uint32)
        for reach in reaches:
            if reach.inside.dtype == np.uint32:
                bits |= reach.inside.view(np.uint32)
            else:
                _allow(bits, reach.inside.view(np.int32))
        return bits

    def _walk(
        self, lexeme: Lexeme, situation: Situation, start: Frontier, shunned: tuple[int, ...]
    ) -> tuple[Ints, Ints, Ints]:
        slack, loop = (lexeme.length.slack, lexeme.length.loop) if lexeme.length else (_NO_SLACK, 0)
        trie, (_, state, need, room) = self._trie, situation
        avoid = np.array(shunned, np.int32)
        return _walk(
            trie.nodes, trie.tokens, start.nodes, avoid, lexeme.automaton.words, state, slack, loop, need, room
        )

    def _reach(self, inside: Ints | Bits, exits: Ints) -> Reach:
        nodes, next_bytes = _branching(self._trie.nodes, exits)
        self.size += _BYTES_PER_ENTRY + inside.nbytes
        if not len(nodes):
            return Reach(inside, None)
        key = nodes.tobytes()
        if key not in self._frontiers:
            self._frontiers[key] = Frontier(nodes, int.from_bytes(next_bytes.tobytes(), "little"))
            self.size += _BYTES_PER_ENTRY + 2 * len(key)
        return Reach(inside, self._frontiers[key])


@kernel()
def _walk(
    nodes: Ints,
    ranked: Ints,
    sources: Ints,
    shunned: Ints,
    automaton: Ints,
    first_state: int,
    slack: Ints,
    loop: int,
    need: int,
    room: int,
) -> tuple[Ints, Ints, Ints]:
    """The tokens that the automaton reads below the sources, the nodes where it accepts, and their sources' depths."""
    flags, starts, lows, highs, targets = columns(automaton)
    tokens, exits, skipped = [], [], []
    for source in sources:
        pending = [(int(source), int(first_state), 0)]
        while pending:
            node, state, length = pending.pop()
            arc, last_arc = starts[state], starts[state + 1]
            for child in range(nodes[node, CHILDREN], nodes[node + 1, CHILDREN]):
                while arc < last_arc and highs[arc] < nodes[child, BYTE]:
                    arc += 1
                if arc == last_arc:
                    break
                if lows[arc] > nodes[child, BYTE]:
                    continue
                target = targets[arc]
                longer = length + 1 if flags[target] & TICKS else length
                if len(slack) and not fits(slack, loop, target, need - longer, room - longer):
                    continue
                if flags[target] & ACCEPTS and longer >= need:
                    if child in shunned:
                        continue
                    exits.append(child)
                    skipped.append(nodes[source, DEPTH])
                for rank in range(nodes[child, FIRST], nodes[child, OWN_END]):
                    tokens.append(ranked[rank])
                if nodes[child, CHILDREN] < nodes[child + 1, CHILDREN]:
                    pending.append((child, target, longer))
    return np.array(tokens, np.int32), np.array(exits, np.int32), np.array(skipped, np.int32)


@kernel()
def _branching(nodes: Ints, exits: Ints) -> tuple[Ints, Bytes]:
    """The exits that have children, each once, and the bytes of those children as 256 bits."""
    next_bytes = np.zeros(32, np.uint8)
    seen = set(exits[:0])
    kept = []
    for node in exits:
        if nodes[node, CHILDREN] < nodes[node + 1, CHILDREN] and node not in seen:
            seen.add(node)
            kept.append(node)
            for child in range(nodes[node, CHILDREN], nodes[node + 1, CHILDREN]):
                next_bytes[nodes[child, BYTE] >> 3] |= 1 << (nodes[child, BYTE] & 7)
    return np.array(kept, np.int32), next_bytes


@kernel()
def _allow(bits: Bits, tokens: Ints) -> None:
    for token in tokens:
        bits[token >> 5] |= 1 << (token & 31)
