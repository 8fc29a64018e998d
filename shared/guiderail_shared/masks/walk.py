"""The kernels behind masks. They take and return few objects, since passing one costs as much as a short walk."""

import numpy as np

from guiderail_shared.grammar.automaton import ACCEPTS, TICKS, columns
from guiderail_shared.grammar.bounds import fits
from guiderail_shared.jit import Bits, Ints, int64, kernel
from guiderail_shared.parser.distinct import SPENT
from guiderail_shared.tokens.trie import BYTE, CHILDREN, FIRST, OWN_END, descend

HEADER_BYTES = 4 + 4 + 32


@kernel()
def walk(
    nodes: Ints,
    ranked: Ints,
    sources: Ints,
    excluded: Ints,
    automaton: Ints,
    first_state: int,
    slack: Ints,
    loop: int,
    need: int,
    room: int,
    budget: int,
) -> Ints:
    """Read the trie below the sources with an automaton. It may not end at an excluded node, nor pass a negated one.

    The result is the count of tokens read, whether one ends where the automaton accepts, the `next_bytes` of the exits,
    those tokens, and the exits: the nodes with children where the automaton accepts. It is empty if the walk was given
    up, after entering `budget` nodes.
    """
    flags, starts, lows, highs, targets = columns(automaton)
    tokens, exits, ends_a_token = [], [], False
    pending = [(int64(source), int64(first_state), 0) for source in sources[::-1]]
    while pending:
        if (budget := budget - 1) < 0:
            return np.zeros(0, np.int32)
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
            ends, goes_on = (flags[target] & ACCEPTS) != 0 and longer >= need, starts[target] < starts[target + 1]
            for banned in excluded:
                ends &= abs(banned) != child
                goes_on &= banned != -child
            if ends or goes_on:
                for rank in range(nodes[child, FIRST], nodes[child, OWN_END]):
                    tokens.append(ranked[rank])
                    ends_a_token |= ends
            if nodes[child, CHILDREN] < nodes[child + 1, CHILDREN]:
                if ends:
                    exits.append(child)
                if goes_on:
                    pending.append((child, target, longer))
    distinct = np.unique(np.array(exits, np.int32)) if len(exits) > 1 else np.array(exits, np.int32)
    header = np.array([len(tokens), int(ends_a_token)], np.int32)
    return np.concatenate((header, next_bytes(nodes, distinct), np.array(tokens, np.int32), distinct))


@kernel()
def next_bytes(nodes: Ints, parents: Ints) -> Ints:
    """Return the bytes of these nodes' children, as 256 bits."""
    bits = np.zeros(8, np.int32)
    for node in parents:
        for child in range(nodes[node, CHILDREN], nodes[node + 1, CHILDREN]):
            bits[nodes[child, BYTE] >> 5] |= 1 << (nodes[child, BYTE] & 31)
    return bits


@kernel()
def banned_nodes(nodes: Ints, sources: Ints, packed: bytes, prefix: bytes) -> Ints:
    """Find the nodes that the rest of each banned text leads to, after a prefix that has been read.

    `packed` is `Bans.packed`. The node of a spent prefix is negated.
    """
    found = [0][:0]
    end = 0
    while end < len(packed):
        kind, start = packed[end], end + 5
        end = start + (packed[end + 1] + 256 * (packed[end + 2] + 256 * (packed[end + 3] + 256 * packed[end + 4])))
        same = 0
        while same < min(len(prefix), end - start) and packed[start + same] == prefix[same]:
            same += 1
        if same == len(prefix) < end - start:
            for source in sources:
                node = descend(nodes, int64(source), packed, start + same, end)
                if node:
                    found.append(-node if kind == SPENT else node)
    found.sort()
    return np.array(found, np.int32)


@kernel()
def allow(bits: Bits, tokens: bytes) -> None:
    """Set the bits of some tokens, which are given as 32-bit ids."""
    for token in np.frombuffer(tokens, np.int32):
        bits[token >> 5] |= 1 << (token & 31)


@kernel()
def fill(bits: Bits, base: Bits, tokens: bytes) -> None:
    """Overwrite `bits` with `base`, and allow the tokens as well."""
    for word in range(len(bits)):
        bits[word] = base[word]
    allow(bits, tokens)


@kernel()
def members(bits: Bits) -> Ints:
    """List the tokens whose bits are set."""
    tokens = [32 * word + bit for word in np.flatnonzero(bits) for bit in range(32) if bits[word] >> bit & 1]
    return np.array(tokens, np.int32)
