"""Remembers what grammars have answered as integer tables, so that a step's kernels need not ask them again.

A *node* is a grammar state, together with the kind of character that the text ends in, since redirects depend on that.
An *edge* leads from a state, over a token and all that it forces, to a node:

    node 4    {"id": 7      with the token ,    forces  "name":     and leads to node 9

The tables start empty. A kernel that misses a node's masks or an edge hands its seat to Python, which adds them here.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple, get_type_hints

import numpy as np

from decode_service.engine.arrays import Record, Records, has_bit, mix, record_type
from decode_service.engine.seats import PLAIN
from decode_service.engine.structured.grammar import EngineGrammar
from decode_service.engine.structured.mask_pool import MaskPool, touch
from guiderail_shared.jit import Bits, Ints, Longs, bare_kernel
from guiderail_shared.matcher.intent import Intent
from guiderail_shared.matcher.states import GrammarState

NO_EDGE = -1

_UNKNOWN = 1 << 40  # The length of a closing that has not been found. It fits in no budget.
_FIRST_SIZE = 1  # So the kernel that grows a table is compiled at start-up, with the first edge.
_BYTES_PER_NODE, _BYTES_PER_EDGE = 1_200, 100  # A node's include its state, which may outlive its grammar here.


class Node(NamedTuple):
    """The record of a node."""

    state: int  # The first node that had its state. Edges start from that.
    is_complete: bool
    is_finished: bool
    follows_digit: bool
    closing: int = _UNKNOWN

    # The rest is set by `TransitionTable.load`.
    serials: int = -1  # The sum of those of its three masks. Once that has changed, one has left the pool.
    allowed: int = 0
    widened: int = 0
    endings: int = 0
    banned: int = 0  # How many tokens are.
    has_redirect: bool = False
    is_layout: bool = False
    tail: int = -1  # The token with which forced text probably goes on.
    lexemes: int = 0  # A hash of what is being read,
    place: int = 0  # and one of where that stands in the grammar.


# A new grammar writes two records for each token, and NumPy takes several times as long over one.
_NODE = struct.Struct("".join("?" if kind is bool else "q" for kind in get_type_hints(Node).values()))


class Edge(NamedTuple):
    """The record of an edge, in a hash table with linear probing."""

    key: int  # Made of its state and its token. It is 0 in an empty entry.
    target: int
    start: int  # Of its tokens in `Transitions.forced`.
    forced: int


class Transitions(NamedTuple):
    """The tables as kernels take them, with the mask pool's arrays."""

    nodes: Records
    edges: Records
    forced: Ints
    words: Bits
    serials: Longs
    uses: Longs


@dataclass(slots=True)
class NodeObjects:
    """What a node's record stands for."""

    state: GrammarState
    previous: int | None  # One of the tokens after which a reply is at this node.
    first: int  # The first node that had its state.
    closing: tuple[int, ...] | None = None
    intent: Intent | None = None
    was_loaded: bool = False


class TransitionTable:
    """Holds the nodes and edges of all grammars. `arrays` is replaced whenever they grow."""

    def __init__(self, pool: MaskPool, *, serves_drafts: bool) -> None:
        self._pool, self._serials, self._serves_drafts = pool, pool.serials.data, serves_drafts
        self.clear()

    def clear(self) -> None:
        """Forget everything. The numbers of nodes then mean nothing."""
        self.size = 0  # In bytes, estimated.
        self.objects: list[NodeObjects] = []
        self._nodes: dict[tuple[GrammarState, int], int] = {}
        self._states: dict[GrammarState, int] = {}
        self._edge_count = self._forced_count = 0
        nodes, edges = (np.zeros(_FIRST_SIZE, record_type(fields)) for fields in (Node, Edge))
        pool = self._pool
        self.arrays = Transitions(nodes, edges, np.zeros(_FIRST_SIZE, np.int32), pool.words, pool.serials, pool.uses)
        self._set_nodes(nodes)

    def node(self, grammar: EngineGrammar, state: GrammarState, previous: int | None) -> int:
        """Return the node of a state after the reply's `previous` token, and note its closing if that is known."""
        node = self._nodes.setdefault((state, grammar.run_after(previous)), len(self.objects))
        if node == len(self.objects):
            if node == len(self._closings):
                self._set_nodes(np.resize(self.arrays.nodes, 2 * node))
            first = self._states.setdefault(state, node)
            record = Node(first, state.row.complete, state.is_finished, grammar.ends_in_digit(previous))
            _NODE.pack_into(self._node_bytes, node * _NODE.size, *record)
            self.objects.append(NodeObjects(state, previous, first))
            self.size += _BYTES_PER_NODE
        if state.closing is not None:
            self._note_closing(node, state.closing)
        return node

    def load(self, grammar: EngineGrammar, node: int) -> None:
        """Put a node's masks in the pool, and fill in the rest of its record."""
        objects, pool = self.objects[node], self._pool
        state, closing = objects.state, objects.closing
        try:
            tail = grammar.jump(state, objects.previous).tail if self._serves_drafts else ()
        except Exception:  # It is only a guess, and the reply may never get as far as the fault.
            tail = ()
        allowed = widened = endings = pool.index(grammar.mask(state))
        if redirect := grammar.redirect(state, objects.previous):
            widened, endings, objects.intent = pool.index(redirect.mask), pool.index(redirect.endings), redirect.intent
        record = Node(
            objects.first,
            state.row.complete,
            state.is_finished,
            grammar.ends_in_digit(objects.previous),
            _UNKNOWN if closing is None else len(closing),
            self._serials[allowed] + self._serials[widened] + self._serials[endings],
            allowed,
            widened,
            endings,
            pool.tokens - pool.sizes[allowed],
            bool(redirect),
            bool(redirect and redirect.intent.is_layout),
            tail[0] if tail else -1,
            *(_signature(state) if self._serves_drafts else (0, 0)),
        )
        _NODE.pack_into(self._node_bytes, node * _NODE.size, *record)
        objects.was_loaded = True

    def add_edge(self, grammar: EngineGrammar, node: int, token: int) -> int:
        """Remember where a token leads, and return that node. The token must be allowed."""
        source = self.objects[node]
        if (known := _target(self.arrays.edges, source.first, token)) != NO_EDGE:
            return known
        if (state := grammar.after(source.state, (token,))) and (forced := grammar.jump(state, token).tokens):
            state = grammar.after(state, forced)
        if state is None:
            raise ValueError(f"the grammar cannot read token {token}, which its mask allows")
        target, start = self.node(grammar, state, forced[-1] if forced else token), self._forced_count
        self._edge_count, self._forced_count = self._edge_count + 1, start + len(forced)
        self.size += _BYTES_PER_EDGE + 8 * len(forced)
        self._make_room()
        if forced:
            self.arrays.forced[start : self._forced_count] = forced
        _add_edge(self.arrays.edges, source.first, token, target, start, len(forced))
        return target

    def find_closing(self, grammar: EngineGrammar, node: int, budget: int) -> None:
        """Search for a node's closing, unless it is known. May raise `PostponedError`."""
        objects = self.objects[node]
        if objects.closing is None:
            grammar.closing(objects.state, budget)
            if objects.state.closing is not None:
                self._note_closing(node, objects.state.closing)

    def _note_closing(self, node: int, closing: tuple[int, ...]) -> None:
        if self.objects[node].closing is None:
            self.objects[node].closing, self._closings[node] = closing, len(closing)

    def _set_nodes(self, nodes: Records) -> None:
        self.arrays = self.arrays._replace(nodes=nodes)
        self._node_bytes, self._closings = nodes.view(np.uint8).data, nodes["closing"].data

    def _make_room(self) -> None:
        if self._forced_count > len(self.arrays.forced):
            self.arrays = self.arrays._replace(forced=np.resize(self.arrays.forced, 2 * self._forced_count))
        if 2 * self._edge_count > len(edges := self.arrays.edges):
            self.arrays = self.arrays._replace(edges=np.zeros(2 * len(edges), edges.dtype))
            _copy_edges(edges, self.arrays.edges)


def _signature(state: GrammarState) -> tuple[int, int]:
    """Hash a state's lexemes, and their positions. Lengths and counts are left out, so a list's items are alike."""
    if state.signature is None:
        lexemes = hash(frozenset([(item.lexeme.automaton.digest, at) for item, at, *_ in state.threads]))
        state.signature = lexemes, hash(frozenset([item.position[:2] for item, *_ in state.threads]))
    return state.signature


@bare_kernel
def masking(nodes: Records, seat: Record, node: int) -> int:
    """Return the node whose mask a seat is under there. It is `PLAIN` where prose may begin."""
    return PLAIN if node == PLAIN or (seat.has_prose and nodes[node].is_complete) else node


@bare_kernel
def use_masks(table: Transitions, node: int) -> bool:
    """Tell whether a node is loaded, and if it is, keep its masks in the pool."""
    record: Record = table.nodes[node]
    if table.serials[record.allowed] + table.serials[record.widened] + table.serials[record.endings] != record.serials:
        return False
    touch(table.uses, record.allowed)
    touch(table.uses, record.widened)
    touch(table.uses, record.endings)
    return True


@bare_kernel
def allows(table: Transitions, node: int, token: int) -> bool:
    """Tell whether a loaded node allows a token."""
    return has_bit(table.words[table.nodes[node].allowed], token)


@bare_kernel
def find_edge(nodes: Records, edges: Records, node: int, token: int) -> int:
    """Return the index of a token's edge, or `NO_EDGE`."""
    index = _probe(edges, _key(nodes[node].state, token))
    return index if edges[index].key else NO_EDGE


@bare_kernel
def _target(edges: Records, state: int, token: int) -> int:
    edge: Record = edges[_probe(edges, _key(state, token))]
    return edge.target if edge.key else NO_EDGE


@bare_kernel
def _add_edge(edges: Records, state: int, token: int, target: int, start: int, forced: int) -> None:
    _insert_edge(edges, _key(state, token), target, start, forced)


@bare_kernel
def _key(state: int, token: int) -> int:
    return (state + 1) << 32 | token


@bare_kernel
def _probe(edges: Records, key: int) -> int:
    index = mix(0, key) & len(edges) - 1
    while edges[index].key and edges[index].key != key:
        index = index + 1 & len(edges) - 1
    return index


@bare_kernel
def _insert_edge(edges: Records, key: int, target: int, start: int, forced: int) -> None:
    edge: Record = edges[_probe(edges, key)]
    edge.key, edge.target, edge.start, edge.forced = key, target, start, forced


@bare_kernel
def _copy_edges(edges: Records, into: Records) -> None:
    for index in range(len(edges)):
        edge = edges[index]
        if edge.key:
            _insert_edge(into, edge.key, edge.target, edge.start, edge.forced)
