"""Builds the mask of a parser state.

A mask is the union of reaches: those of the lexemes being read, and of every lexeme that the parser lets follow within
one token. The parser is asked once per lexeme on that path, never per byte or per token.
"""

from typing import NamedTuple

import numpy as np

from shared import walk
from shared.distinct import has_texts
from shared.jit import Bits
from shared.parser import Ending, Item, Parser, Row, Thread
from shared.reach import Frontier, Reach, Reaches
from shared.trie import Trie
from shared.vocabulary import Vocabulary


class Mask(NamedTuple):
    """Shared mask words, and 32-bit ids to allow as well.

    The walk does not know which text a token gives a distinct lexeme. Where that could matter later in the same token,
    the token is `doubtful`, and only reading it can tell.
    """

    many: Bits
    few: bytes
    doubtful: tuple[int, ...] = ()


class Masks:
    """What all grammars share over one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.words = (len(vocabulary) + 31) // 32
        self.trie = Trie(vocabulary.tokens)
        self._stop = np.array(sorted(vocabulary.stop_tokens), np.int32).tobytes()
        self._named = {name: token.to_bytes(4, "little") for name, token in vocabulary.named.items()}
        self._nothing = np.zeros(self.words, np.uint32)
        self.forget()

    @property
    def size(self) -> int:
        return self.reaches.size + 4 * self.words * len(self._unions)

    def forget(self) -> None:
        self.reaches = Reaches(self.trie, self.words)
        self._unions: dict[frozenset[Reach], Bits] = {}

    def mask(self, parser: Parser, threads: tuple[Thread, ...], row: Row) -> Mask:
        reaches = self.reaches
        few = [self._named[name] for name, _ in row.specials] + [self._stop] * row.complete
        many: list[Reach] = []
        doubtful: list[Reach | Frontier] = []
        visited: set[tuple[Row, Frontier, bool]] = set()
        pending = [(threads, reaches.root, False)]
        for threads, start, past_distinct in pending:
            ended: dict[Frontier, list[Ending]] = {}
            for item, state, length, text in threads:
                if not (state or item.first_bytes & start.next_bytes):
                    continue
                shunned = b"" if item.bans is None else reaches.shunned(item.bans, text, start)
                reach = reaches.reach(item.lexeme, reaches.situation(item.lexeme, state, length), start, shunned)
                if reach.many is None:
                    few.append(reach.few)
                else:
                    many.append(reach)
                if reach.exits is not None:
                    ended.setdefault(reach.exits, []).append((item, b""))
                if item.bans is not None:
                    doubtful += self._doubts(item, reach, past_distinct)
            for frontier, endings in ended.items():
                past = past_distinct or any(item.bans for item, _ in endings)
                following = parser.after(tuple(endings))
                if (following, frontier, past) not in visited:
                    visited.add((following, frontier, past))
                    pending.append((following.threads, frontier, past))
        mask = Mask(self._union(many), b"".join(few))
        return mask._replace(doubtful=self._among(mask, doubtful)) if doubtful else mask

    def without(self, mask: Mask, banned: list[int]) -> Mask:
        bits = mask.many.copy()
        walk.allow(bits, mask.few)
        for token in banned:
            bits[token >> 5] &= 0xFFFFFFFF ^ (1 << (token & 31))
        return Mask(bits, b"")

    def _doubts(self, item: Item, reach: Reach, past_distinct: bool) -> list[Frontier | Reach]:
        """Where a distinct lexeme makes tokens doubtful: below a frontier, or inside a reach."""
        lexeme, doubts = item.lexeme, list[Frontier | Reach]()
        if past_distinct:
            # The text before may equal this one or, in a finite language, leave a prefix of it spent.
            doubts += [] if lexeme.is_endless and not reach.ends_a_token else [reach]
        used = len(item.place[3].texts) + self.trie.depth
        if reach.exits and (past_distinct or not (lexeme.is_endless or has_texts((lexeme,), 1 << used.bit_length()))):
            doubts.append(reach.exits)  # Or this text may be the language's last, and then no separator may follow.
        return doubts

    def _among(self, mask: Mask, doubts: list[Frontier | Reach]) -> tuple[int, ...]:
        allowed, suspect = mask.many.copy(), self._nothing.copy()
        walk.allow(allowed, mask.few)
        for doubt in doubts:
            if isinstance(doubt, Reach):
                suspect |= self.reaches.bits(doubt)
            else:
                walk.allow(suspect, b"".join([self.trie.tokens_from(node).tobytes() for node in doubt.nodes.tolist()]))
        return tuple(walk.members(allowed & suspect).tolist())

    def _union(self, reaches: list[Reach]) -> Bits:
        if len(reaches) < 2:
            return self._nothing if not reaches or reaches[0].many is None else reaches[0].many
        key = frozenset(reaches)
        if key not in self._unions:
            self._unions[key] = np.bitwise_or.reduce([reach.many for reach in key if reach.many is not None])
        return self._unions[key]
