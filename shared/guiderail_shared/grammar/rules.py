"""The intermediate form: rules over byte-level lexemes. Every front end lowers to it, and one matcher runs it.

A rule is a small graph whose edges read a symbol. Rules may be ambiguous and recurse in any way. The compiler hands
over only trimmed rules: each edge lies on a path to the end of its rule, and each symbol matches some text. That is why
the matcher can treat whatever it can read as completable.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from guiderail_shared.grammar.automaton import Automaton
from guiderail_shared.grammar.bounds import UNBOUNDED, Bounds
from guiderail_shared.grammar.multiples import Multiples


@dataclass(frozen=True, eq=False)
class Lexeme:
    """A terminal of the grammar: the texts that an automaton accepts.

    With `taken`, the lexeme is *distinct*: its text is none of those, and none that a distinct lexeme has read earlier
    in the same run of the rule. With `multiples`, its text is one of those too.
    """

    automaton: Automaton
    length: Bounds | None = None
    taken: frozenset[bytes] | None = None
    multiples: Multiples | None = None

    @cached_property
    def digest(self) -> bytes:
        """Names its automaton and its bounds by their content, for caches that all grammars share."""
        return self.automaton.digest + (b"%d %d" % (self.length.least, self.length.most) if self.length else b"")

    @property
    def is_endless(self) -> bool:
        """Whether every prefix that can go on at all has endlessly many completions, so that none is ever used up."""
        return self.automaton.is_endless and (self.length is None or self.length.most == UNBOUNDED)


@dataclass(frozen=True)
class Special:
    """A token that is read whole: an added one such as `<tool_call>`, or any of a set, as `token_sets` names them."""

    name: str


@dataclass(frozen=True)
class RuleCall:
    """A nonterminal: reads the whole of the rule with this index."""

    rule: int


Symbol = Lexeme | Special | RuleCall | None


class Edge(NamedTuple):
    """A step within a rule. With no symbol it reads nothing."""

    symbol: Symbol
    target: int
    ticks: bool = False  # It counts one towards the rule's bounds.
    mark: int = 0  # If positive: one run of the rule takes at most one edge with this mark.
    closes: bool = False  # It waits until all of the rule's required marks have been taken.


@dataclass(frozen=True, eq=False)
class Rule:
    """A rule as a graph, in which `edges[node]` leave a node. Node 0 starts, and rule 0 is the grammar's start rule."""

    edges: tuple[tuple[Edge, ...], ...]
    finals: frozenset[int]
    count: Bounds | None = None
    required: frozenset[int] = frozenset()
    is_set: bool = False  # Whether it reads a JSON array in which no object or array may repeat.
    is_plain: bool = field(init=False)  # Whether it has no count and no marks, which could close an edge.

    def __post_init__(self) -> None:
        has_marks = self.required or [edge for row in self.edges for edge in row if edge.mark]
        object.__setattr__(self, "is_plain", self.count is None and not has_marks)

    @cached_property
    def exhaustible(self) -> frozenset[int]:
        """The nodes that have a way out which can be used up. One is entered only if some way out is left.

        So are those that can only go on to such a node, as the symbols of a tag go on to a key.
        """
        rows = {node: edges for node, edges in enumerate(self.edges) if node not in self.finals}
        found = [node for node, edges in rows.items() if any(map(_can_be_used_up, edges))]
        # Leaving out the nodes after those keeps the parser from looking ahead in circles.
        past = {*found, *(edge.target for node in found for edge in rows[node])}
        sources = defaultdict(list)
        for node, edges in rows.items() if found else ():
            if edges and node not in past and all(_only_reads_to(edges[0].target, edge) for edge in edges):
                sources[edges[0].target].append(node)
        for node in found:
            found += sources.pop(node, ())
        return frozenset(found)


def _only_reads_to(target: int, edge: Edge) -> bool:
    return edge.target == target and not isinstance(edge.symbol, RuleCall)


def _can_be_used_up(edge: Edge) -> bool:
    return bool(edge.mark) or (isinstance(edge.symbol, Lexeme) and edge.symbol.taken is not None)
