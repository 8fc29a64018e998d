"""Decides whether one grammar accepts all that another does, and if not, finds a short text that shows it: a *witness*.

JSON Schemas are compared by their meaning, not by how a reply is spelled, and regexes by their automata. For both, the
difference `inner and not outer` is compiled as a grammar, and its shortest text is the witness. Inclusion is
undecidable for context-free grammars, so there a witness is looked for among samples, and finding none proves nothing.

    inner                  outer                verdict
    {"type": "integer"}    {"type": "number"}   Included
    {"enum": ["a", "b"]}   {"const": "a"}       The witness "b"
    [0-9]+                 [0-9]{1,3}           The witness 0000
    root ::= "a" | "b"     root ::= "a"         The witness b
    root ::= "a"+          root ::= "a"*        Undecided, though it is included
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from random import Random
from typing import NamedTuple

from compiler_service import limits
from compiler_service.analysis.samples import sample_text
from compiler_service.automata import dfa
from compiler_service.automata.spelling import as_utf8
from compiler_service.compile.compiler import compile_source, only_lexeme
from compiler_service.compile.jobs import CompileJob
from compiler_service.errors import GrammarError
from compiler_service.frontends.json_schema import document
from compiler_service.frontends.json_schema.inclusion import is_provably_empty
from compiler_service.frontends.json_schema.lower import lower_formulas
from compiler_service.frontends.json_schema.membership import Membership
from compiler_service.frontends.json_schema.reader import FormulaReader
from compiler_service.frontends.json_schema.shapes import Not
from compiler_service.frontends.json_schema.values import SchemaLowering
from compiler_service.frontends.regex.lower import regex_dfa
from compiler_service.rules.builder import Builder
from compiler_service.rules.findings import Findings
from compiler_service.rules.speller import Speller
from guiderail_shared.closing.closer import PostponedError
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.grammar.source import CompileOptions
from guiderail_shared.parser.earley import AmbiguityError
from guiderail_shared.runtime.validation import parse_json
from guiderail_shared.tokens.token_sets import is_added_token

_SAMPLES = 64
_ANY_KEYS = CompileOptions(extra_keys="allow")
_GIVING_UP = GrammarError, AmbiguityError, PostponedError, RecursionError


class Verdict(NamedTuple):
    """The outcome of a comparison. If it is decided and has no witness, the outer grammar includes the inner."""

    is_decided: bool
    witness: str | None = None  # The inner grammar accepts it, and the outer does not.


def compare(inner: CompileJob, outer: CompileJob) -> Verdict:
    """Tell whether `outer` accepts all that `inner` does. If no exact method applies or finishes, try samples."""
    if (inner.source, inner.references) == (outer.source, outer.references):
        return Verdict(True)
    kinds = {inner.source.kind, outer.source.kind}
    with suppress(*_GIVING_UP), limits.budget(limits.AUTOMATA_WORK):
        if kinds == {"json_schema"}:
            return _compare_schemas(inner, outer)
        if kinds == {"regex"}:
            return _compare_regexes(inner, outer)
    with suppress(*_GIVING_UP):
        accepts = _acceptor(outer)
        witness = min((text for text in _sample_texts(inner) if not accepts(text)), key=len, default=None)
        return Verdict(witness is not None, witness)
    return Verdict(False)


def _compare_schemas(inner: CompileJob, outer: CompileJob) -> Verdict:
    difference = _root_schema(inner), Not((_root_schema(outer),))
    with suppress(*_GIVING_UP):
        if is_provably_empty(difference):
            return Verdict(True)
    return _shortest_witness(lower_formulas(SchemaLowering(Builder(), _ANY_KEYS), difference))


def _compare_regexes(inner: CompileJob, outer: CompileJob) -> Verdict:
    difference, builder = dfa.difference(regex_dfa(inner.source.text), regex_dfa(outer.source.text)), Builder()
    if not difference.finals:
        return Verdict(True)
    return _shortest_witness(only_lexeme(builder, builder.lexeme(as_utf8(difference))))


def _shortest_witness(snapshot: Snapshot) -> Verdict:
    """Return the verdict that has the shortest text of a grammar as its witness. It is undecided if none is found."""
    speller = Speller(snapshot)
    tokens = speller.closing(speller.start)
    return Verdict(False) if tokens is None else Verdict(True, speller.text(tokens))


def _sample_texts(job: CompileJob) -> Iterator[str]:
    snapshot, random = _compiled(job), Random(0)
    speller, is_json = Speller(snapshot), job.source.kind == "json_schema"
    samples = (sample_text(speller, random, is_json=is_json) for _ in range(_SAMPLES))
    return (text for text in (_shortest_witness(snapshot).witness, *samples) if text is not None)


def _acceptor(job: CompileJob) -> Callable[[str], bool]:
    """Return a test of whether the grammar may accept a text. In doubt it says yes, so that no witness is false."""
    if job.source.kind != "json_schema":
        speller = Speller(_compiled(job))
        # The name of a token may have been meant as text, or the reverse, so such a sample proves nothing.
        return lambda text: speller.accepts(text) or any(name in text for name in speller.names)
    root, membership = _root_schema(job), Membership(FormulaReader(Findings()))

    def accepts(text: str) -> bool:
        try:
            value = parse_json(text)
        except ValueError as error:
            return not isinstance(error, json.JSONDecodeError)
        return membership.fits((root,), value, loose=True)

    return accepts


def _root_schema(job: CompileJob) -> document.Schema:
    return document.load(job.source.parsed(), job.documents())


def _compiled(job: CompileJob) -> Snapshot:
    snapshot = compile_source(job.source.parsed(), job.source.kind, _ANY_KEYS, job.documents())
    if not all(map(is_added_token, snapshot.special_names)):
        raise GrammarError("which texts a set of tokens allows depends on the model")
    return snapshot
