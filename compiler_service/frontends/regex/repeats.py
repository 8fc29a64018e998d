"""Finds the repeats that would be costly to write out, and rewrites a regex around them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from compiler_service import limits
from compiler_service.frontends.regex.tree import (
    Branch,
    Chars,
    Lookaround,
    Node,
    Nodes,
    Repeat,
    descendants,
    is_fixed,
    width,
)
from guiderail_shared.grammar.bounds import UNBOUNDED


class CountedRepeat(NamedTuple):
    """A regex whose length tells how often its one large repeat has matched, so that a lexeme can count it."""

    before: Nodes
    repeat: Repeat
    after: Nodes

    @property
    def lengths(self) -> tuple[int, int]:
        return width((*self.before, self.repeat, *self.after))

    @property
    def unbounded(self) -> Nodes:
        return *self.before, without_bounds(self.repeat), *self.after


def is_large(node: Node) -> bool:
    """Tell whether a node is a repeat that would cost too many states to write out."""
    if not isinstance(node, Repeat) or _copies(node) < 2:
        return False
    return _size((node,)) > (limits.WRITTEN_OUT if _copies(node) > limits.FEW_REPEATS else limits.FEW_WRITTEN_OUT)


def has_large(nodes: Nodes) -> bool:
    return any(map(is_large, descendants(nodes)))


def as_counted_repeat(nodes: Nodes) -> CountedRepeat | None:
    """Split a regex around its one countable repeat.

    None unless there is one, and the rest is small and of one length.
    """
    for index, node in enumerate(nodes):
        if isinstance(node, Repeat) and is_countable(node):
            before, after = nodes[:index], nodes[index + 1 :]
            rest = before + after
            return CountedRepeat(before, node, after) if is_fixed(rest) and not has_large(rest) else None
    return None


def is_countable(node: Node) -> bool:
    """Tell whether a node is a large repeat of something small that has one length."""
    if not (isinstance(node, Repeat) and is_large(node)):
        return False
    return is_fixed(node.body) and width(node.body)[0] > 0 and not has_large(node.body)


def without_bounds(repeat: Repeat) -> Repeat:
    """Return the repeat as a `*` or, if it must match at least once, a `+`."""
    return replace(repeat, least=min(repeat.least, 1), most=UNBOUNDED)


def segments(nodes: Nodes) -> Iterator[Nodes]:
    """Split a sequence into each node that holds a large repeat, and each run of those that hold none."""
    for holds, run in groupby(nodes, lambda node: has_large((node,))):
        segment = tuple(run)
        yield from zip(segment) if holds else [segment]


def with_large_repeats(nodes: Nodes, change: Callable[[Repeat], Repeat]) -> Nodes:
    """Change each large repeat, the inner ones first."""

    def changed(node: Node) -> Node:
        if isinstance(node, Branch):
            return Branch(tuple(with_large_repeats(option, change) for option in node.options))
        if isinstance(node, Repeat | Lookaround):
            node = replace(node, body=with_large_repeats(node.body, change))
        return change(node) if isinstance(node, Repeat) and is_large(node) else node

    return tuple(changed(node) if has_large((node,)) else node for node in nodes)


def unfolded(nodes: Nodes, opens: Callable[[Node], bool]) -> list[Nodes] | None:
    """Expand a regex to alternatives in which no branch or repeat is left that `opens`. None if that takes too many."""
    done: list[Nodes] = []
    pending = [nodes]
    while pending:
        nodes = pending.pop()
        limits.spend(len(nodes))
        at, node = next(((at, node) for at, node in enumerate(nodes) if opens(node)), (0, None))
        if isinstance(node, Branch):
            pending += ((*nodes[:at], *option, *nodes[at + 1 :]) for option in node.options)
        elif isinstance(node, Repeat) and node.most <= limits.UNFOLDED:
            pending += (nodes[:at] + node.body * times + nodes[at + 1 :] for times in range(node.least, node.most + 1))
        elif node is None:
            done.append(nodes)
        else:
            return None
        if len(done) + len(pending) > limits.UNFOLDED:
            return None
    return done


def _copies(repeat: Repeat) -> int:
    return repeat.most if repeat.most < UNBOUNDED else max(repeat.least, 1)


def _size(nodes: Nodes) -> int:
    """Estimate the cost of writing nodes out, with 1 for an ASCII class.

    Other characters need states between their bytes.
    """
    size = 0
    for node in nodes:
        match node:
            case Chars(members):
                size += 4 + len(members) // 8 if members and members[-1][1] > 0x7F else 1
            case Branch(options):
                size += sum(map(_size, options))
            case Repeat(body):
                size += _copies(node) * _size(body)
            case Lookaround(body):
                size += _size(body)
    return size
