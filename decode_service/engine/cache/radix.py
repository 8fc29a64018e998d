"""Owns the KV pool's slots, one per token, and keeps those of computed tokens in a radix tree for reuse.

Every slot is in exactly one state: free; evictable, in a node that no lease holds; or in use, in a held node or private
to a lease. A lease holds its whole path, so a node is released no later than its parent, and the node that was released
longest ago is always a leaf.

Say that the tree has the tokens `a b c` in slots 0 to 2, and a request comes for `a b d`:

    share(lease, "a b")      The node splits into "a b" and "c". The lease has slots 0 1, both shared.
    grow(lease, 1)           It has 0 1 3, and slot 3 is private.
    share(lease, "a b d")    Slot 3 becomes the node "d", which other requests can now find.
    release(lease)           All four slots are evictable: first "c", then "d", then "a b".
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from guiderail_shared.jit import Ints, bare_kernel

_NO_SLOTS: Ints = np.zeros(0, np.int32)


@dataclass(eq=False, slots=True)
class RadixNode:
    """A run of tokens and their slots. `holders` counts the leases that keep it from being evicted."""

    salt: str
    tokens: Ints
    slots: Ints
    parent: "RadixNode | None"
    children: dict[tuple[str, int], "RadixNode"] = field(default_factory=dict)
    holders: int = 0

    @property
    def key(self) -> tuple[str, int]:
        return self.salt, self.tokens.item(0)


@dataclass(eq=False, slots=True)
class Lease:
    """A request's slots, in the order of its tokens. The first `shared` are the tree's, down to `node`."""

    salt: str = ""  # Only leases with equal salts share anything.
    slots: Ints = field(default_factory=lambda: _NO_SLOTS)
    shared: int = 0
    node: RadixNode | None = None


class RadixCache:
    """Hands out slots to leases, and evicts the least recently used prefixes when it runs short."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = capacity
        self.evictable = 0
        self.on_evict: Callable[[Ints], None] | None = None
        self._stack = np.arange(capacity, dtype=np.int32)[::-1].copy()  # The first `free` of these are free.
        self._root = RadixNode("", _NO_SLOTS, _NO_SLOTS, None)
        self._released: OrderedDict[RadixNode, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.free + self.evictable

    def held_by(self, leases: Sequence[Lease]) -> int:
        """Count the slots that would be in use if these were the only leases."""
        nodes = {node for lease in leases for node in _path(lease.node)}
        return sum(len(node.slots) for node in nodes) + sum(len(lease.slots) - lease.shared for lease in leases)

    def take(self, count: int) -> Ints:
        """Hand out slots, evicting if need be. They must be added to leases as private ones."""
        assert count <= self.available
        while self.free < count:
            self._evict(count - self.free)
        self.free -= count
        return self._stack[self.free : self.free + count][::-1].copy()

    def give_back(self, slots: Ints) -> None:
        """Free private slots that have been taken off their leases."""
        self._stack[self.free : self.free + len(slots)] = slots[::-1]
        self.free += len(slots)

    def grow(self, lease: Lease, count: int) -> None:
        """Give a lease private slots."""
        lease.slots = np.concatenate([lease.slots, self.take(count)])

    def match(self, salt: str, tokens: Ints) -> int:
        """Count how many of these tokens, from the start, the tree has."""
        return sum(map(len, self._walk(salt, tokens)))

    def find(self, salt: str, tokens: Ints) -> Ints:
        """Return the slots of as many of these tokens, from the start, as the tree has."""
        return np.concatenate([_NO_SLOTS, *self._walk(salt, tokens)])

    def cached_slots(self) -> Ints:
        return np.concatenate([_NO_SLOTS, *(node.slots for node in self._nodes())])

    def share(self, lease: Lease, tokens: Ints) -> None:
        """Use the tree's slots for as many of the lease's tokens as it has, and hand it those that it lacks.

        The lease grows if the tree reaches further. Slots handed over must be filled before any other row reads them.
        """
        node, start, found = lease.node or self._root, lease.shared, []
        while lease.shared < len(tokens) and (child := node.children.get((lease.salt, tokens.item(lease.shared)))):
            node = lease.node = self._common_part(child, tokens[lease.shared :])
            self._hold(node)
            found.append(node.slots)
            lease.shared += len(node.slots)
        if found:
            if start < len(lease.slots):
                self.give_back(lease.slots[start : lease.shared])
            lease.slots = np.concatenate([lease.slots[:start], *found, lease.slots[lease.shared :]])
        if (start := lease.shared) < (end := min(len(lease.slots), len(tokens))):
            lease.node = RadixNode(lease.salt, tokens[start:end].copy(), lease.slots[start:end].copy(), node, holders=1)
            node.children[lease.node.key], lease.shared = lease.node, end

    def release(self, lease: Lease) -> None:
        """Empty a lease. Its private slots are freed, and its shared ones stay cached."""
        self.give_back(lease.slots[lease.shared :])
        for node in _path(lease.node):
            node.holders -= 1
            if not node.holders:
                self._released[node] = None
                self.evictable += len(node.slots)
        lease.slots, lease.shared, lease.node = _NO_SLOTS, 0, None

    def audit(self, leases: Sequence[Lease]) -> None:
        """Recount everything, given all live leases, and raise if the books do not balance."""
        nodes, held = self._nodes(), [node for lease in leases for node in _path(lease.node)]
        assert all(node.holders == held.count(node) for node in nodes)
        assert set(self._released) == set(nodes) - set(held)
        assert self.evictable == sum(len(node.slots) for node in self._released)
        owned = [node.slots for node in nodes] + [lease.slots[lease.shared :] for lease in leases]
        assert sorted(np.concatenate([self._stack[: self.free], *owned])) == list(range(self.capacity))

    def _nodes(self) -> list[RadixNode]:
        nodes = list(self._root.children.values())
        for node in nodes:
            nodes += node.children.values()
        return nodes

    def _walk(self, salt: str, tokens: Ints) -> Iterator[Ints]:
        """Yield, node by node, the slots of the tokens that the tree has."""
        node, count = self._root, 0
        while count < len(tokens) and (child := node.children.get((salt, tokens.item(count)))):
            same = common_length(child.tokens, tokens[count:])
            yield child.slots[:same]
            node, count = child, count + same
            if same < len(child.tokens):
                break

    def _common_part(self, node: RadixNode, tokens: Ints) -> RadixNode:
        """Return the node, or split a parent off it, so as to have just the tokens that both start with."""
        if (count := common_length(node.tokens, tokens)) == len(node.tokens):
            return node
        assert node.parent is not None
        upper = RadixNode(node.salt, node.tokens[:count], node.slots[:count], node.parent, holders=node.holders)
        node.parent.children[upper.key] = upper
        node.tokens, node.slots, node.parent = node.tokens[count:], node.slots[count:], upper
        upper.children[node.key] = node
        return upper

    def _hold(self, node: RadixNode) -> None:
        if not node.holders:
            self._released.pop(node, None)
            self.evictable -= len(node.slots)
        node.holders += 1

    def _evict(self, count: int) -> None:
        """Free up to `count` slots from the end of the leaf that has been unused for longest."""
        leaf = next(iter(self._released))
        freed = leaf.slots[-count:]
        self.give_back(freed)
        if self.on_evict:
            self.on_evict(freed)
        self.evictable -= len(freed)
        if count < len(leaf.slots):
            leaf.tokens, leaf.slots = leaf.tokens[:-count], leaf.slots[:-count]
        else:
            assert leaf.parent is not None
            del self._released[leaf], leaf.parent.children[leaf.key]


@bare_kernel
def common_length(ours: Ints, theirs: Ints) -> int:
    """Return the length of the longest common prefix."""
    length, most = 0, min(len(ours), len(theirs))
    while length < most and ours[length] == theirs[length]:
        length += 1
    return length


def _path(node: RadixNode | None) -> Iterator[RadixNode]:
    while node is not None and node.parent is not None:
        yield node
        node = node.parent
