"""Builds the mask of a parser state.

A mask is the union of reaches: those of the lexemes being read, and of every lexeme that the parser lets follow within
one token. The parser is asked once per lexeme on that path, never per byte or per token. `reach` has an example.
"""

from dataclasses import dataclass

import numpy as np

from guiderail_shared.jit import Bits, Ints
from guiderail_shared.masks import walk
from guiderail_shared.masks.reach import Frontier, Reach, ReachCache
from guiderail_shared.parser.distinct import has_texts
from guiderail_shared.parser.earley import EarleyItem, EarleyRow, Parser, Thread
from guiderail_shared.tokens.trie import Trie
from guiderail_shared.tokens.vocabulary import Vocabulary


@dataclass(eq=False, slots=True)
class Mask:
    """The allowed tokens: `many` as mask words that other masks share, and `few` more as 32-bit ids.

    The walk does not know which text a token gives a distinct lexeme. Where that could matter later in the same token,
    the token is `doubtful`, and only reading it can tell. So is a token in a number that must be a multiple.
    """

    many: Bits
    few: bytes
    doubtful: tuple[int, ...] = ()

    def bits(self) -> Bits:
        """Return all of the allowed tokens as new mask words."""
        bits = self.many.copy()
        walk.allow(bits, self.few)
        return bits


class MaskBuilder:
    """Builds masks over one vocabulary. All grammars share it, with its trie and its reaches."""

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
        """Drop the cached reaches and their unions."""
        self.reaches = ReachCache(self.trie, self.words)
        self._unions: dict[frozenset[Reach], Bits] = {}

    def mask(self, parser: Parser, threads: tuple[Thread, ...], row: EarleyRow) -> Mask:
        """Build the mask of a state. The caller settles doubtful tokens, token sets and `uniqueItems`."""
        reaches = self.reaches
        few = [self._stop] if row.complete else []
        for name, _ in row.specials:
            few.append(self._named.get(name, b""))  # A set of tokens is left to `GrammarStates`.
        many: list[Reach] = []
        doubtful: list[Reach | Frontier] = []
        pending = [(threads, reaches.root, False)]
        visited: set[tuple[EarleyRow, Frontier, bool]] = set()
        for threads, start, past_distinct in pending:
            ended: dict[Frontier, tuple[EarleyItem, ...]] = {}
            known, next_bytes, has_distinct = start.reaches, start.next_bytes, past_distinct
            for item, state, length, text in threads:
                if not (state or item.first_bytes & next_bytes):
                    continue
                lexeme = item.lexeme
                if item.bans is not None:
                    reach = reaches.reach(lexeme, state, length, start, reaches.excluded_nodes(item.bans, text, start))
                    doubtful += self._doubts(item, reach, past_distinct)
                    has_distinct = True
                else:
                    usual = None if lexeme.length else known.get((lexeme.automaton.digest, state))
                    reach = usual or reaches.reach(lexeme, state, length, start)
                    if lexeme.multiples:
                        doubtful += (reach, reach.exits or reach)
                if reach.many is None:
                    few.append(reach.few)
                else:
                    many.append(reach)
                if (exits := reach.exits) is not None:
                    ended[exits] = (*ended[exits], item) if exits in ended else (item,)
            for exits, items in ended.items():
                following = parser.after_any_text(items)
                past = has_distinct and (past_distinct or any(item.bans for item in items))
                if (visit := (following, exits, past)) not in visited:
                    visited.add(visit)
                    pending.append((following.threads, exits, past))
        mask = Mask(self._union(many) if many else self._nothing, b"".join(few), ())
        return Mask(mask.many, mask.few, self._doubtful_tokens(mask, doubtful)) if doubtful else mask

    def without_tokens(self, mask: Mask, banned: list[int]) -> Mask:
        bits = mask.bits()
        for token in banned:
            bits[token >> 5] &= 0xFFFFFFFF ^ (1 << (token & 31))
        return Mask(bits, b"")

    def with_tokens(self, mask: Mask, tokens: list[Ints]) -> Mask:
        bits = mask.bits()
        walk.allow(bits, b"".join(some.tobytes() for some in tokens))
        return Mask(bits, b"")

    def _doubts(self, item: EarleyItem, reach: Reach, past_distinct: bool) -> list[Frontier | Reach]:
        """Find where a distinct lexeme makes tokens doubtful: below a frontier, or inside a reach."""
        lexeme = item.lexeme
        doubts: list[Frontier | Reach] = []
        if past_distinct:
            # The text before may equal this one or, in a finite language, leave a prefix of it spent.
            doubts += [] if lexeme.is_endless and not reach.ends_a_token else [reach]
        used = len(item.position[3].texts) + self.trie.depth
        if reach.exits and (past_distinct or not (lexeme.is_endless or has_texts((lexeme,), 1 << used.bit_length()))):
            doubts.append(reach.exits)  # Or this text may be the language's last, and then no separator may follow.
        return doubts

    def _doubtful_tokens(self, mask: Mask, doubts: list[Frontier | Reach]) -> tuple[int, ...]:
        """List the mask's tokens that are inside these reaches or below these frontiers."""
        allowed, suspect = mask.bits(), self._nothing.copy()
        for doubt in doubts:
            if isinstance(doubt, Reach):
                suspect |= self.reaches.bits(doubt)
            else:
                walk.allow(suspect, b"".join([self.trie.tokens_from(node).tobytes() for node in doubt.nodes.tolist()]))
        return tuple(walk.members(allowed & suspect).tolist())

    def _union(self, reaches: list[Reach]) -> Bits:
        if len(reaches) == 1 and reaches[0].many is not None:
            return reaches[0].many
        key = frozenset(reaches)
        if key not in self._unions:
            self._unions[key] = np.bitwise_or.reduce([reach.many for reach in key if reach.many is not None])
        return self._unions[key]
