"""Computes the width report: how large a compiled grammar is, how much it leaves to the model, and where."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from random import Random
from typing import Any

from compiler_service.rules.findings import Finding, Findings
from compiler_service.rules.speller import END, byte_vocabulary
from guiderail_shared.grammar.rules import Lexeme
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.matcher.matcher import Matcher
from guiderail_shared.parser.earley import AmbiguityError
from guiderail_shared.tokens.vocabulary import Vocabulary

_SAMPLES, _SAMPLE_BYTES = 8, 300
_FREE_RUN = 12  # A sample tries to end free text after about this many bytes.
_CLOSERS = b"\"']}),;\n"


@dataclass(frozen=True)
class WidthReport:
    """The size of a compiled grammar, and how much it leaves to the model."""

    states: int
    snapshot_bytes: int
    compile_seconds: float
    forced_share: float  # Of the bytes in seeded sample texts, those that had no alternative.
    warnings: tuple[Finding, ...]  # Where valid texts were given up, or a keyword is not what it seems.
    wide: tuple[Finding, ...]  # Where the grammar leaves much open, with advice.

    def as_json(self) -> dict[str, Any]:
        findings = {name: [finding._asdict() for finding in getattr(self, name)] for name in ("warnings", "wide")}
        return asdict(self) | findings


@dataclass(frozen=True, eq=False, repr=False)
class CompiledGrammar(Snapshot):
    """A snapshot fresh from the compiler, which can still report on itself."""

    findings: Findings = field(default_factory=Findings)
    seconds: float = 0.0

    @cached_property
    def report(self) -> WidthReport:
        """The width report, which is computed on first use."""
        automata = {symbol.automaton for symbol in self.symbols if isinstance(symbol, Lexeme)}
        states = sum(map(len, automata)) + sum(len(rule.edges) for rule in self.rules)
        findings = tuple(self.findings.warnings), tuple(self.findings.wide)
        return WidthReport(states, len(self.to_bytes()), self.seconds, _forced_share(self), *findings)


def _forced_share(snapshot: Snapshot) -> float:
    vocabulary, random = byte_vocabulary(snapshot), Random(0)
    forced = [is_forced for _ in range(_SAMPLES) for is_forced in _sample(snapshot, vocabulary, random)]
    return sum(forced) / len(forced) if forced else 1.0


def _sample(snapshot: Snapshot, vocabulary: Vocabulary, random: Random) -> Iterator[bool]:
    """Tell for each byte of a random text whether it was forced. A text that grows too ambiguous ends there."""
    with suppress(AmbiguityError):
        matcher = Matcher(snapshot, vocabulary)
        for _ in range(_SAMPLE_BYTES):
            bits = int.from_bytes(matcher.mask().tobytes(), "little")
            allowed = [token for token in range(len(vocabulary)) if bits >> token & 1]
            # Escapes are another spelling of a character, not another character.
            plain = [token for token in allowed if token != ord("\\")] or allowed
            usual = [token for token in plain if not 0x7F <= token < END] or plain
            closers = [token for token in usual if token == END or (token < END and token in _CLOSERS)]
            token = random.choice(closers if closers and random.random() < 1 / _FREE_RUN else usual)
            if token == END:
                break
            matcher.accept(token)
            yield len(plain) == 1
