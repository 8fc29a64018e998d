"""Every limit on a grammar's size, its nesting and the work of compiling it."""

from typing import NamedTuple

from compiler_service.errors import GrammarError


class Limit(NamedTuple):
    most: int
    of: str

    def check(self, amount: int) -> None:
        if amount > self.most:
            raise GrammarError(f"the grammar is past the limit of {self.most:,} {self.of}")


SOURCE = Limit(16 << 20, "characters in a schema")
TEXT_SOURCE = Limit(1 << 20, "characters in a regex, Lark or GBNF grammar")
JSON_DEPTH = Limit(200, "levels of JSON nesting")
COMBINATOR_DEPTH = Limit(64, "references and combinators applied to one value")
ALTERNATIVES = Limit(200_000, "alternatives for one value")
MERGES = Limit(600_000, "steps to combine subschemas")
EVALUATIONS = Limit(256, "ways to tell which keys or items are unevaluated")
KEY_CLASSES = Limit(256, "kinds of key that an object's patterns tell apart")
ARRAY_STATES = Limit(5_000, "states to count what an array contains")
NUMBER_DIGITS = Limit(400, "digits in a numeric bound")
RULES = Limit(100_000, "rules")
EDGES = Limit(1_000_000, "rule edges")
NFA_STATES = Limit(200_000, "states in a regex, with its repetitions written out")
DFA_STATES = Limit(20_000, "states in a deterministic automaton")
DFA_WORK = Limit(5_000_000, "steps to make a regex deterministic")
ARCS = Limit(2_000_000, "transitions in a lexeme")
LEXEME_PARTS = Limit(64, "ways for one terminal to end")
EXPANSIONS = Limit(50_000, "alternatives and symbols in a Lark grammar, with its options and references written out")
GRAMMAR_DEPTH = Limit(100, "levels of nesting in a rule")
LOWER_BOUND = Limit(1_000_000, "as a least length or count")
SLACK_CELLS = Limit(4_000_000, "cells in the table that matches a pattern with a length")

# Where combinators multiply to more alternatives than this, the first are kept and the compile warns.
KEPT_ALTERNATIVES = 64
SOLUTION_STEPS = 30_000  # A value that has taken this many keeps an eighth as many from then on.

# A proof that a subschema is empty only saves work, and is given up past these.
PROOF_DEPTH = 5
PROOF_STEPS = 2_000

# Past these, the compile worker is killed.
WORKER_SECONDS = 20
WORKER_BYTES = 2 << 30
