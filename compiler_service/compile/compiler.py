"""Compiles a grammar's source to a snapshot: picks the front end, lowers to rules, and warms masks."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from pydantic import ValidationError

from compiler_service import limits
from compiler_service.compile import warming
from compiler_service.compile.report import CompiledGrammar
from compiler_service.errors import GrammarError
from compiler_service.frontends.cfg.gbnf import lower_gbnf
from compiler_service.frontends.cfg.lark import lower_lark
from compiler_service.frontends.guidance.lower import lower_guidance
from compiler_service.frontends.json_schema.lower import lower_schema
from compiler_service.frontends.json_schema.showing import show
from compiler_service.frontends.regex.symbols import regex_symbol
from compiler_service.rules.builder import Builder
from compiler_service.rules.findings import advise_if_wide
from compiler_service.rules.mutable_rule import START
from guiderail_shared.grammar.rules import Lexeme
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.grammar.source import CompileOptions, ExtraKeys, KeyOrder, Whitespace, escape_surrogates
from guiderail_shared.runtime.validation import describe
from guiderail_shared.tokens.vocabulary import Vocabulary


def compile_grammar(
    source: Any,
    kind: str = "json_schema",
    *,
    vocabulary: Vocabulary | None = None,
    whitespace: Whitespace = "flexible",
    key_order: KeyOrder = "declared",
    extra_keys: ExtraKeys = "allow",
) -> CompiledGrammar:
    """Compile a parsed JSON Schema, a `"choice"` of strings, or a text: `"regex"`, `"lark"`, `"guidance"` or `"gbnf"`.

    Whatever is wrong with the grammar is a `GrammarError`. The snapshot works with any vocabulary; giving one saves its
    matchers their slowest first masks. Its `report` is the width report.
    """
    try:
        options = CompileOptions(whitespace=whitespace, key_order=key_order, extra_keys=extra_keys)
    except ValidationError as error:
        raise GrammarError(describe(error)[1]) from None
    return compile_source(source, kind, options, {}, vocabulary)


def compile_source(
    source: Any, kind: str, options: CompileOptions, references: Mapping[str, Any], vocabulary: Vocabulary | None = None
) -> CompiledGrammar:
    """Compile a parsed source under these options. `references` are the documents that it may refer to, by URI."""
    start, builder = time.perf_counter(), Builder()
    try:
        with limits.budget(limits.AUTOMATA_WORK):
            snapshot = _lower(builder, source, kind, options, references)
        shown = _shown(source, kind, references) if options.is_shown else ""
    except RecursionError:
        raise GrammarError("the grammar is past the limit on nesting") from None
    if vocabulary is not None:
        snapshot = warming.warm(snapshot, vocabulary, warming.LIGHT)
    seconds = time.perf_counter() - start
    fields = snapshot.rules, snapshot.warnings, snapshot.warm, builder.findings, seconds
    return CompiledGrammar(
        *fields, relaxed=snapshot.relaxed, checks=snapshot.checks, shown=shown, outline=snapshot.outline
    )


def _shown(source: Any, kind: str, references: Mapping[str, Any]) -> str:
    """Return the grammar as the text that is shown to the model."""
    if kind == "json_schema":
        return escape_surrogates(show(source, references))
    return source if isinstance(source, str) else "\n".join(source)


def _lower(
    builder: Builder, source: Any, kind: str, options: CompileOptions, references: Mapping[str, Any]
) -> Snapshot:
    if kind == "json_schema":
        return lower_schema(builder, source, options, references)
    if options.tail and (options.tail.fields or options.tail.is_needed):
        raise GrammarError("only a JSON Schema has fields to relax; other grammars take tail: 'text'")
    if kind == "choice":
        return _lower_choice(builder, source)
    lowerings: dict[str, Callable[[Builder, str], Snapshot]] = {
        "regex": _lower_regex,
        "lark": lower_lark,
        "guidance": partial(lower_guidance, options=options),
        "gbnf": lower_gbnf,
    }
    if kind not in lowerings:
        raise GrammarError(f"the kind {kind!r} is not one of json_schema, choice, {', '.join(lowerings)}")
    if not isinstance(source, str):
        raise GrammarError(f"a grammar of kind {kind} must be a string")
    limits.TEXT_SOURCE.check(len(source))
    return lowerings[kind](builder, source.removeprefix("\ufeff" if kind != "regex" else ""))


def _lower_regex(builder: Builder, source: str) -> Snapshot:
    rule, symbol = builder.rule(), regex_symbol(builder, source)
    advise_if_wide(builder.findings, (1, 1), "the regex", symbol)
    rule.edge(START, symbol, rule.node(final=True))
    return builder.build()


def _lower_choice(builder: Builder, options: Any) -> Snapshot:
    if not (isinstance(options, list | tuple) and options and all(isinstance(option, str) for option in options)):
        raise GrammarError("a choice must be a list of at least one string")
    try:
        return only_lexeme(builder, builder.literal(*(option.encode() for option in options)))
    except UnicodeEncodeError:
        raise GrammarError("a choice holds a lone surrogate, which is not text") from None


def only_lexeme(builder: Builder, lexeme: Lexeme) -> Snapshot:
    """Build the grammar that reads one lexeme and nothing else."""
    rule = builder.rule()
    rule.edge(START, lexeme, rule.node(final=True))
    return builder.build()
