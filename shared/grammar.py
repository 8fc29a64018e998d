"""The intermediate form: rules over byte-level lexemes. Every front end lowers to it, and one matcher runs it.

A rule is a small graph whose edges read a symbol. Rules may be ambiguous and recurse in any way. The compiler hands
over only trimmed rules: each edge lies on a path to the end of its rule, and each symbol matches some text. That is why
the matcher can treat whatever it can read as completable.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shared.automaton import Automaton
from shared.bounds import Bounds


@dataclass(frozen=True, eq=False)
class Lexeme:
    """Text that an automaton accepts.

    With `taken`, the lexeme is *distinct*: its text is none of those, and none that a distinct lexeme has read earlier
    in the same run of the rule. A distinct lexeme ends in a delimiter of its own, and can grow without limit before
    it, so that only the delimiter is ever refused.
    """

    automaton: Automaton
    length: Bounds | None = None
    taken: frozenset[bytes] | None = None


@dataclass(frozen=True)
class Special:
    """One of the tokenizer's added tokens, such as `<tool_call>`, read whole."""

    name: str


@dataclass(frozen=True)
class Call:
    rule: int


Symbol = Lexeme | Special | Call | None


class Edge(NamedTuple):
    """A step within a rule. With no symbol it reads nothing."""

    symbol: Symbol
    target: int
    ticks: bool = False  # It counts one towards the rule's bounds.
    mark: int = 0  # If positive: one run of the rule takes at most one edge with this mark.
    closes: bool = False  # It waits until all of the rule's required marks have been taken.


@dataclass(frozen=True, eq=False)
class Rule:
    """`edges[node]` leave a node. Node 0 starts, and rule 0 is the grammar's."""

    edges: tuple[tuple[Edge, ...], ...]
    finals: frozenset[int]
    count: Bounds | None = None
    required: frozenset[int] = frozenset()

    @cached_property
    def choices(self) -> dict[int, frozenset[int]]:
        """The nodes that only marked edges leave, with those marks. Once they are all taken, the node is a dead end."""
        return {
            node: frozenset(edge.mark for edge in edges)
            for node, edges in enumerate(self.edges)
            if node not in self.finals and all(edge.mark for edge in edges)
        }
