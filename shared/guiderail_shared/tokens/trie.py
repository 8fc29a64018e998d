"""A vocabulary's tokens as a byte trie. It knows nothing of grammars.

Nodes are numbered breadth first, so a node's children are adjacent and sorted by byte. Tokens are ranked by their
bytes, so the tokens at and below a node are one range of ranks. The same tokens always give the same numbering, which
lets a snapshot name nodes.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from guiderail_shared.jit import Bits, Bytes, Ints, kernel

# Columns of `Trie.nodes`. Ranks from FIRST up to OWN_END end at the node; those up to END pass through it.
CHILDREN, BYTE, FIRST, OWN_END, END, DEPTH = range(6)
_MAX_NODES, _MAX_DEPTH = 1 << 24, (1 << 16) - 1


class Trie:
    """A byte trie in flat arrays. `nodes` has a row for each node, and `tokens` has the ids by rank."""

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
        self.parent_edges: Bits = self.nodes[:-1, BYTE].astype(np.uint32)
        self.parent_edges[1:] |= numbers.repeat(np.diff(self.nodes[:, CHILDREN])) << 8
        by_rank = np.argsort(self.nodes[:-1, FIRST], kind="stable").astype(np.uint32)
        self.ends: Bits = np.zeros(len(tokens) + -len(tokens) % 32, np.uint32)
        self.ends[self.tokens] = by_rank.repeat((self.nodes[:, OWN_END] - self.nodes[:, FIRST])[by_rank])

    def __len__(self) -> int:
        return len(self.nodes) - 1

    def children(self, node: int) -> Iterator[tuple[bytes, int]]:
        """Yield a node's children, each after the byte that leads to it."""
        first, end = self.nodes[node : node + 2, CHILDREN].tolist()
        return ((bytes((byte,)), child) for child, byte in enumerate(self.nodes[first:end, BYTE].tolist(), first))

    def tokens_at(self, node: int) -> Ints:
        return self.tokens[self.nodes[node, FIRST] : self.nodes[node, OWN_END]]

    def tokens_from(self, node: int) -> Ints:
        """Return the tokens that end at a node or below it."""
        return self.tokens[self.nodes[node, FIRST] : self.nodes[node, END]]

    def tokens_past(self, text: bytes) -> Ints:
        """Return the tokens that start with a text and are longer."""
        node = descend(self.nodes, 0, text, 0, len(text))
        return self.tokens[self.nodes[node, OWN_END] : self.nodes[node, END] if node else 0]

    def fewest_tokens(self, text: bytes) -> list[int]:
        """Return the shortest spelling of a text, with long tokens early. It is empty if the text has none."""
        tokens: list[int] = _segment(self.nodes, self.tokens, text).tolist()
        return tokens


@kernel()
def descend(nodes: Ints, node: int, text: bytes, start: int, end: int) -> int:
    """Return the node that `text[start:end]` leads to from `node`, or 0 if there is none."""
    for at in range(start, end):
        low, last = nodes[node, CHILDREN], nodes[node + 1, CHILDREN]
        high = last
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if nodes[middle, BYTE] < text[at] else (low, middle)
        if low == last or nodes[low, BYTE] != text[at]:
            return 0
        node = low
    return node


@kernel()
def _segment(nodes: Ints, ranked: Ints, text: bytes) -> Ints:
    size = len(text)
    counts, firsts = np.full(size + 1, size + 1), np.zeros(size, np.int32)  # Of the best spelling from each byte on.
    counts[size] = 0
    for start in range(size - 1, -1, -1):
        node = 0
        for end in range(start + 1, size + 1):
            node = descend(nodes, node, text, end - 1, end)
            if not node:
                break
            if nodes[node, FIRST] < nodes[node, OWN_END] and counts[end] < counts[start]:
                counts[start], firsts[start] = counts[end] + 1, node
    tokens, start = np.zeros(counts[0] if counts[0] <= size else 0, np.int32), 0
    for index in range(len(tokens)):
        tokens[index] = ranked[nodes[firsts[start], FIRST]]
        start += nodes[firsts[start], DEPTH]
    return tokens


@kernel()
def _lay_out(texts: Bytes, offsets: Ints) -> Ints:
    """Build the node table for sorted texts, with one more row that closes the last node's children."""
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
