"""Reads the whole token trie with an automaton, for a state that lets much of it through.

A walk spends its time on branches that the processor cannot predict. A sweep visits even the dead nodes, but has no
such branch, and so takes a tenth of the time of a wide walk.
"""

import numpy as np
from numpy.typing import NDArray

from guiderail_shared.grammar.automaton import ACCEPTS, TICKS, columns
from guiderail_shared.grammar.bounds import fits
from guiderail_shared.jit import Bits, Ints, int64, kernel, uint64
from guiderail_shared.tokens.trie import CHILDREN

MAX_STATES = (1 << 16) - 1


@kernel()
def sweep(
    nodes: Ints,
    parent_edges: Bits,
    ends: Bits,
    excluded: Ints,
    automaton: Ints,
    state: int,
    slack: Ints,
    loop: int,
    need: int,
    room: int,
) -> tuple[Bits, Ints]:
    """Find from the root what `walk.walk` would: the tokens inside the lexeme, as mask words, and the exits.

    No excluded node may be negated.
    """
    table, flags = _dense(automaton)
    dead = len(flags) - 1
    states, lengths = np.empty(len(parent_edges), np.uint16), np.zeros(len(parent_edges), np.uint16)
    states[0] = state
    for node in range(uint64(1), uint64(len(parent_edges))):
        states[node] = table[states[parent_edges[node] >> np.uint32(8)], np.uint8(parent_edges[node])]
    if len(slack):
        for node in range(uint64(1), uint64(len(parent_edges))):
            lengths[node] = lengths[parent_edges[node] >> np.uint32(8)] + ((flags[states[node]] & TICKS) != 0)
    for node in excluded:
        if (table[states[node]] == dead).all():
            states[node] = dead
    states[0] = dead  # Tokens with no text end at the root.
    exits = [
        node
        for node in range(uint64(len(parent_edges)))
        if flags[states[node]] & ACCEPTS
        and need <= lengths[node] <= room
        and nodes[node, CHILDREN] < nodes[node + uint64(1), CHILDREN]
        and int64(node) not in excluded
    ]
    bits = np.empty(len(ends) // 32, np.uint32)
    for word in range(len(bits)):
        allowed = 0
        for bit, node in enumerate(ends[32 * word : 32 * word + 32]):
            inside, length = states[node] != dead, int64(lengths[node])
            if len(slack):
                inside &= fits(slack, loop, uint64(states[node] * inside), need - length, room - length)
            allowed |= inside << bit
        bits[word] = allowed
    return bits, np.array(exits, np.int32)


@kernel()
def _dense(automaton: Ints) -> tuple[NDArray[np.uint16], Ints]:
    """Build the table of targets by state and byte, and each state's flags. One more state is added, which is dead."""
    flags, starts, lows, highs, targets = columns(automaton)
    table = np.full((len(flags) + 1, 256), len(flags), np.uint16)
    for state in range(len(flags)):
        for arc in range(starts[state], starts[state + 1]):
            table[state, lows[arc] : highs[arc] + 1] = targets[arc]
    return table, np.append(flags, np.int32(0))
