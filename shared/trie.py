"""A vocabulary's tokens as a byte trie. It knows nothing of grammars.

Nodes are numbered breadth first, so a node's children are adjacent and sorted by byte. Tokens are ranked by their
bytes, so the tokens at and below a node are one range of ranks. The same tokens always give the same numbering, which
lets a snapshot name nodes.
"""

from collections.abc import Sequence

import numpy as np

from shared.jit import Bits, Bytes, Ints, kernel

# Columns of `Trie.nodes`. Ranks from FIRST up to OWN_END end at the node; those up to END pass through it.
CHILDREN, BYTE, FIRST, OWN_END, END, DEPTH = range(6)
_MAX_NODES, _MAX_DEPTH = 1 << 24, (1 << 16) - 1


class Trie:
    def __init__(self, tokens: Sequence[bytes]) -> None:
        ranked = sorted((token for token, text in enumerate(tokens) if text), key=tokens.__getitem__)
        texts = [tokens[token] for token in ranked]
        offsets = np.cumsum([0, *map(len, texts)], dtype=np.int32)
        self.tokens: Ints = np.array(ranked, np.int32)
        self.nodes = _lay_out(np.frombuffer(b"".join(texts), np.uint8), offsets)
        self.depth = int(self.nodes[:, DEPTH].max())
        if len(self) > _MAX_NODES or self.depth > _MAX_DEPTH:
            raise ValueError("the vocabulary is too large")
        # The same trie, packed for a sweep: each node's parent and byte, and the node at which each token ends.
        numbers = np.arange(len(self), dtype=np.uint32)
        self.links: Bits = self.nodes[:-1, BYTE].astype(np.uint32)
        self.links[1:] |= numbers.repeat(np.diff(self.nodes[:, CHILDREN])) << 8
        by_rank = np.argsort(self.nodes[:-1, FIRST], kind="stable").astype(np.uint32)
        self.ends: Bits = np.zeros(len(tokens) + -len(tokens) % 32, np.uint32)
        self.ends[self.tokens] = by_rank.repeat((self.nodes[:, OWN_END] - self.nodes[:, FIRST])[by_rank])

    def __len__(self) -> int:
        return len(self.nodes) - 1

    def tokens_from(self, node: int) -> Ints:
        """The tokens that end at a node or below it."""
        return self.tokens[self.nodes[node, FIRST] : self.nodes[node, END]]


@kernel()
def _lay_out(texts: Bytes, offsets: Ints) -> Ints:
    """The node table for sorted texts, with one more row that closes the last node's children."""
    nodes = np.zeros((len(texts) + 2, 6), np.int32)
    nodes[0, END] = len(offsets) - 1
    node, count = 0, 1
    while node < count:
        rank, end, depth = nodes[node, FIRST], nodes[node, END], nodes[node, DEPTH]
        while rank < end and offsets[rank + 1] - offsets[rank] == depth:
            rank += 1
        nodes[node, OWN_END], nodes[node, CHILDREN] = rank, count
        while rank < end:
            byte = texts[offsets[rank] + depth]
            nodes[count, BYTE], nodes[count, FIRST], nodes[count, DEPTH] = byte, rank, depth + 1
            while rank < end and texts[offsets[rank] + depth] == byte:
                rank += 1
            nodes[count, END] = rank
            count += 1
        node += 1
    nodes[count, CHILDREN] = count
    return nodes[: count + 1].copy()
