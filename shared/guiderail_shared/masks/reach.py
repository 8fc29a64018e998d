"""Finds and caches the tokens that one lexeme can read: the part of a mask that needs no parser.

From a *frontier*, a set of trie nodes, a lexeme in some state has a *reach*: the tokens that stay inside it, and the
nodes where it can end with the rest of a token left over. Those exits are the next lexeme's frontier. At the start of
`NUMBER ("," NUMBER)*`, with the tokens `1`  `12`  `1,`  `1,2`  `1]`  `,`  `]`  `a`:

    lexeme   from the frontier   tokens inside   exits
    NUMBER   the root            `1`  `12`       the node `1`. The node `12` has no children, so it is no exit
    ","      the node `1`        `1,`            the node `1,`
    NUMBER   the node `1,`       `1,2`           none

The mask is those four tokens. Results are keyed by the automaton's content, so a string, a number or a comma is walked
once for all grammars.
"""

from dataclasses import dataclass, field

import numpy as np

from guiderail_shared.grammar.automaton import Automaton
from guiderail_shared.grammar.bounds import NO_SLACK, UNBOUNDED
from guiderail_shared.grammar.rules import Lexeme
from guiderail_shared.grammar.snapshot import Situation
from guiderail_shared.jit import Bits, Ints
from guiderail_shared.masks import sweep, walk
from guiderail_shared.parser.distinct import Bans
from guiderail_shared.tokens.trie import Trie

_NO_NODES = np.zeros(0, np.int32)
_BYTES_PER_ENTRY = 400
_SWEEP_GAIN = 256  # A walk that enters one node in so many has cost a tenth of a sweep, and most such walks are wide.


@dataclass(eq=False, slots=True)
class Frontier:
    """Trie nodes from which a lexeme starts to read, and the cached reaches from them.

    Each node has children. `next_bytes` is the bytes of those children, as a bit set.
    """

    nodes: Ints
    next_bytes: int
    reaches: dict[tuple[object, ...], "Reach"] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Reach:
    """The tokens inside a lexeme, as 32-bit ids if they are few and as mask words if not; and where it can end."""

    few: bytes
    many: Bits | None
    exits: Frontier | None
    ends_a_token: bool


def _key(situation: Situation, excluded: bytes = b"") -> tuple[object, ...]:
    """Return a reach's key in its frontier.

    Usually that is the digest and the state, which `MaskBuilder` looks up itself.
    """
    return (*situation, excluded) if excluded or situation[2] or situation[3] < UNBOUNDED else situation[:2]


class ReachCache:
    """Computes and keeps the reaches over one vocabulary. `size` estimates their bytes."""

    def __init__(self, trie: Trie, words: int) -> None:
        self.size = 0
        self.root = Frontier(np.zeros(1, np.int32), (1 << 256) - 1)
        self._trie = trie
        self._words = words
        self._walk_budget = len(trie) // _SWEEP_GAIN
        self._frontiers: dict[bytes, Frontier | None] = {b"": None}

    def situation(self, lexeme: Lexeme, state: int, length: int) -> Situation:
        """Return all that decides which tokens a lexeme can read next."""
        if lexeme.length is None:
            return lexeme.automaton.digest, state, 0, UNBOUNDED
        return lexeme.automaton.digest, state, *lexeme.length.need_and_room(length, self._trie.depth)

    def reach(self, lexeme: Lexeme, state: int, length: int, start: Frontier, excluded: bytes = b"") -> Reach:
        """Return a lexeme's reach from a frontier. `excluded` is a result of `excluded_nodes`."""
        situation = self.situation(lexeme, state, length)
        key = _key(situation, excluded)
        reach = start.reaches.get(key)
        if reach is None:
            reach = start.reaches[key] = self._find(lexeme, situation, start, excluded)
        return reach

    def unbounded_reach(self, automaton: Automaton, state: int) -> Reach:
        """Return the reach from the root of an automaton whose length has no limits."""
        return self.root.reaches.get((automaton.digest, state)) or self.reach(Lexeme(automaton), state, 0, self.root)

    def excluded_nodes(self, banned: Bans, text: bytes, start: Frontier) -> bytes:
        """Find the nodes at which a token would carry `text` on to a banned one, as 32-bit numbers."""
        return walk.banned_nodes(self._trie.nodes, start.nodes, banned.packed, text).tobytes() if banned.packed else b""

    def adopt(self, situation: Situation, inside: Bits, exits: Ints) -> None:
        """Take a reach from the root that was computed elsewhere."""
        if _key(situation) not in self.root.reaches:
            if len(inside) != self._words or not ((exits >= 0) & (exits < len(self._trie))).all():
                raise ValueError("a warm mask does not fit the vocabulary")
            self.root.reaches[_key(situation)] = self._wide(inside.copy(), exits.copy())

    def bits(self, reach: Reach) -> Bits:
        """Return a copy of the tokens inside a reach, as mask words."""
        bits = np.zeros(self._words, np.uint32) if reach.many is None else reach.many.copy()
        walk.allow(bits, reach.few)
        return bits

    def _find(self, lexeme: Lexeme, situation: Situation, start: Frontier, excluded: bytes) -> Reach:
        """Compute a reach by a walk. One from the root that passes its budget is given up for a sweep."""
        trie, automaton, (_, state, need, room) = self._trie, lexeme.automaton, situation
        slack, loop = (lexeme.length.slack, lexeme.length.loop) if lexeme.length else (NO_SLACK, 0)
        reader = automaton.words, state, slack, loop, need, room
        avoid = np.frombuffer(excluded, np.int32).copy() if excluded else _NO_NODES
        can_sweep = start is self.root and not (excluded and avoid[0] < 0) and len(automaton) < sweep.MAX_STATES
        budget = self._walk_budget + len(automaton) if can_sweep else UNBOUNDED
        data = walk.walk(trie.nodes, trie.tokens, start.nodes, avoid, *reader, budget).tobytes()
        if not data:
            return self._wide(*sweep.sweep(trie.nodes, trie.parent_edges, trie.ends, avoid, *reader))
        split = walk.HEADER_BYTES + 4 * int.from_bytes(data[:4], "little")
        few, many = data[walk.HEADER_BYTES : split], None
        if len(few) > self._words // 2:  # Setting so many bits each time would cost more than copying words.
            few, many = b"", np.zeros(self._words, np.uint32)
            walk.allow(many, data[walk.HEADER_BYTES : split])
        return self._make(few, many, data[split:], data[8 : walk.HEADER_BYTES], data[4] > 0)

    def _wide(self, inside: Bits, exits: Ints) -> Reach:
        return self._make(b"", inside, exits.tobytes(), walk.next_bytes(self._trie.nodes, exits).tobytes(), True)

    def _make(self, few: bytes, many: Bits | None, exits: bytes, next_bytes: bytes, ends_a_token: bool) -> Reach:
        self.size += _BYTES_PER_ENTRY + (len(few) if many is None else many.nbytes)
        if exits not in self._frontiers:
            self._frontiers[exits] = Frontier(
                np.frombuffer(exits, np.int32).copy(), int.from_bytes(next_bytes, "little")
            )
            self.size += _BYTES_PER_ENTRY + 2 * len(exits)
        return Reach(few, many, self._frontiers[exits], ends_a_token)
