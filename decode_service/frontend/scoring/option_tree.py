"""Finds the probability of each of some options, with as few passes of the model as its tolerance allows.

An option's weight is the probability that the model writes all of its tokens, through the one that ends it. No mean is
taken, so a label gains nothing from a long and predictable tail, and one that starts another does not get its weight.

The spellings form a tree of tokens. Each scored position also lists its likeliest tokens, which gives some siblings
their probability and the rest a bound. The heaviest branches are followed until all others together hardly count:

    card      0.90    _arrival  0.80    "}  0.79     Whole.
                      _linking  0.09                 To be followed next.
    refund    0.0001                                 Left as it is. Its options share that weight.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from decode_service.engine.messages import OutputToken

Spelling = tuple[int, ...]

_END = -1  # A certain token, after a spelling that is the start of another.


class Probe(NamedTuple):
    """Tokens to run after the prompt. Those from `start` on are to be scored."""

    tokens: Spelling
    start: int


class _Node:
    """The first `depth` tokens of some spellings, each with its option. Until it `is_exact`, `logprob` is a bound."""

    def __init__(self, depth: int) -> None:
        self.depth, self.logprob = depth, 0.0
        self.spellings: list[tuple[int, Spelling]] = []
        self.is_exact, self.is_scored = not depth, False  # If it is scored, its children have their `logprob`.

    @cached_property
    def children(self) -> dict[int, "_Node"]:
        children = defaultdict[int, _Node](lambda: _Node(self.depth + 1))
        for option, spelling in self.spellings:
            if len(spelling) > self.depth:
                children[spelling[self.depth]].spellings.append((option, spelling))
        if children and (ended := [pair for pair in self.spellings if len(pair[1]) == self.depth]):
            children[_END].spellings = ended
        return dict(children)


class OptionTree:
    """Weighs options, of which each has one spelling or more.

    Once no `probes` are left, the `probabilities` are together off by at most `tolerance`.
    """

    def __init__(self, spellings: Sequence[Sequence[Spelling]], tolerance: float) -> None:
        self._root, self._count, self._tolerance = _Node(0), len(spellings), tolerance
        self._root.spellings = [(option, one) for option, own in enumerate(spellings) for one in dict.fromkeys(own)]

    def probes(self) -> Iterator[Probe]:
        """Yield what to score next: the heaviest unfinished branches, until the rest are within the tolerance."""
        weights = self._weights()
        unfinished = sorted((node for node in weights if node.children or not node.is_exact), key=weights.__getitem__)
        left = math.fsum(weights[node] for node in unfinished)
        whole = math.fsum(weights.values()) - left
        allowed = self._tolerance * whole
        while unfinished and left > allowed:
            yield _probe(node := unfinished.pop())
            # A branch that is about to be followed may prove as heavy as its bound. If not, the next round goes on.
            left, allowed = left - weights[node], allowed + self._tolerance * weights[node]

    def observe(self, known: Spelling, scored: Sequence[OutputToken]) -> None:
        """Take in the scores of some tokens, which follow `known` ones that have been scored before."""
        node = self._root
        for before in known:
            node = node.children[before]
        for token in scored:
            assert token.logprob is not None
            listed = dict(token.alternatives)
            ceiling = min(listed.values(), default=0)
            listed |= {token.id: token.logprob, _END: 0}
            for one, child in node.children.items():
                if not child.is_exact:
                    child.logprob, child.is_exact = node.logprob + listed.get(one, ceiling), one in listed
            node.is_scored = True
            node = node.children[token.id]

    def probabilities(self) -> list[float]:
        """Return each option's share of the weight of all."""
        shares = [0.0] * self._count
        for node, weight in self._weights().items():
            for option, _ in node.spellings:
                shares[option] += weight / len(node.spellings)
        total = math.fsum(shares)
        return [share / total for share in shares]

    def weight(self, option: int) -> float:
        """Return the probability that the model, left to itself, writes an option in one of its finished spellings."""
        finished = (node for node in self._frontier() if node.is_exact and not node.children)
        return math.fsum(math.exp(node.logprob) for node in finished if node.spellings[0][0] == option)

    def _weights(self) -> dict[_Node, float]:
        """Return the weight of each node at which the scores end, as a share of the heaviest."""
        frontier = list(self._frontier())
        most = max(node.logprob for node in frontier)
        return {node: math.exp(node.logprob - most) if node.logprob < most else 1.0 for node in frontier}

    def _frontier(self) -> Iterator[_Node]:
        pending = [self._root]
        for node in pending:
            if node.is_scored:
                pending += node.children.values()
            else:
                yield node


def _probe(node: _Node) -> Probe:
    """Follow a branch to its end, or one token past its next fork."""
    start = node.depth - (not node.is_exact)
    while node.children:
        is_fork, node = len(node.children) > 1, next(iter(node.children.values()))
        if is_fork:
            break
    return Probe(node.spellings[0][1][: node.depth], start)
