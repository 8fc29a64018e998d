"""Holds every limit on a grammar's size, its nesting and the work of compiling it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from compiler_service.errors import GrammarError


class Limit(NamedTuple):
    """An upper bound, with the words by which an error names what it counts."""

    most: int
    of: str

    def check(self, amount: int) -> None:
        """Raise a `GrammarError` if the amount is past the limit."""
        if amount > self.most:
            raise self.error()

    def error(self) -> GrammarError:
        return GrammarError(f"the grammar is past the limit of {self.most:,} {self.of}")


SOURCE = Limit(16 << 20, "characters in a schema")
TEXT_SOURCE = Limit(1 << 20, "characters in a regex, Lark or GBNF grammar")
YAML_SOURCE = Limit(1 << 20, "characters in a YAML schema, with its aliases written out")
JSON_DEPTH = Limit(200, "levels of JSON nesting")
COMBINATOR_DEPTH = Limit(64, "references and combinators applied to one value")
ONE_OF_DEPTH = Limit(16, "levels of oneOf applied to one value")
ALTERNATIVES = Limit(200_000, "alternatives for one value")
MERGES = Limit(600_000, "steps to combine subschemas")
EVALUATIONS = Limit(256, "ways to tell which keys or items are unevaluated")
KEY_CLASSES = Limit(256, "kinds of key that an object's patterns tell apart")
ARRAY_STATES = Limit(5_000, "states to count what an array contains")
SET_ITEMS = Limit(200, "as the least count of unique objects or arrays")
NUMBER_DIGITS = Limit(400, "digits in a numeric bound")
RULES = Limit(100_000, "rules")
EDGES = Limit(1_000_000, "rule edges")
NFA_STATES = Limit(200_000, "states in a regex, with its repetitions written out")
DFA_STATES = Limit(20_000, "states in a deterministic automaton")
AUTOMATA_WORK = Limit(5_000_000, "steps to build the automata of one grammar")
INLINING_WORK = Limit(300_000, "steps to make one lexeme of several GBNF rules")
SHADOWING_WORK = Limit(200_000, "steps to look for branches that never match")  # Past it, the search just ends.
ARCS = Limit(2_000_000, "transitions in a lexeme")
LEXEME_PARTS = Limit(64, "ways for one terminal to end")
EXPANSIONS = Limit(50_000, "alternatives and symbols in a Lark grammar, with its options and references written out")
GRAMMAR_DEPTH = Limit(100, "levels of nesting in a rule")
TOKEN_SETS = Limit(1_000, "different tokens by number and sets of tokens")
EMPTY_REPEATS = Limit(1_000, "repetitions of something that can be empty")
LOWER_BOUND = Limit(1_000_000, "as a least length or count")
SHOWN = Limit(1 << 20, "characters in a schema that is shown to the model, with its references written out")
SLACK_CELLS = Limit(4_000_000, "cells in the table that matches a pattern with a length")

# Where combinators multiply to more alternatives than this, the first are kept and the compile warns.
KEPT_ALTERNATIVES = 64
SOLUTION_STEPS = 30_000  # A value that has taken this many keeps an eighth as many from then on.
SCHEMA_STEPS = 100_000  # Once a whole schema has, a product or a negation keeps no more than it started with.

# A repeat is counted, and not written out, if it would be larger than so many ASCII classes. One of few copies is
# allowed more, since counting it would save little.
WRITTEN_OUT = 200
FEW_REPEATS, FEW_WRITTEN_OUT = 8, 1_000
UNFOLDED = 16  # Alternatives into which a regex is taken apart, so that each can be counted by its length.

REMAINDERS = 250  # An automaton follows so many for `multipleOf`. Past these, the matcher does the arithmetic.
LISTED_MULTIPLES = 2_000  # It does none for unique items. Between bounds, so many are listed instead.

# Undeclared keys are told apart by automata alone, so a greater `maxLength` for them is lowered to this.
KEY_LENGTH = 512

# With `key_order="auto"`, an optional key is written once for each gap between the required ones. An object may have
# so many such places for each of its keys. Wider objects share a budget, past which they keep the declared order.
FREE_KEY_PLACES = 4
KEY_PLACES = 10_000

# In the guidance dialect, a rule of up to so many symbols is written out at each use, where it has rivals of its own.
INLINED_SYMBOLS = 12
# The parser is followed to find those rivals: for so many steps in all, and for fewer through places seen before.
CONTEXT_STEPS, REVISIT_STEPS = 400_000, 30_000
REVISITS = 32

# A proof that a subschema is empty only saves work, and is given up past these.
PROOF_DEPTH = 5
PROOF_STEPS = 2_000

# Past these, the compile worker is killed.
WORKER_SECONDS = 20
WORKER_BYTES = 2 << 30


@dataclass
class _Budget:
    limit: Limit
    spent: int = 0


# Automata are built by functions that are cached across grammars, so the budget cannot be one of their arguments.
_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@contextmanager
def budget(limit: Limit) -> Iterator[None]:
    """Hold the work on automata inside this block to a limit. It counts towards an outer budget too."""
    token = _budget.set(inner := _Budget(limit))
    try:
        yield
    finally:
        _budget.reset(token)
        spend(inner.spent)


def spend(steps: int) -> None:
    """Charge work to the current budget, if there is one. A step is about one visit to a state or transition."""
    if current := _budget.get():
        current.spent += steps
        current.limit.check(current.spent)
