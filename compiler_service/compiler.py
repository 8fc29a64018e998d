"""From a grammar's source to a snapshot: pick the front end, lower to rules, warm."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from compiler_service import limits, warming
from compiler_service.automata.spelling import as_utf8
from compiler_service.errors import GrammarError
from compiler_service.json_schema.lower import lower_schema
from compiler_service.regex.lower import regex_dfa
from compiler_service.rules.builder import Builder
from compiler_service.rules.draft import START
from shared.plan import ExtraKeys, KeyOrder, Options, Whitespace
from shared.snapshot import Snapshot
from shared.validation import describe
from shared.vocabulary import Vocabulary


def compile_grammar(
    source: Any,
    kind: str = "json_schema",
    *,
    vocabulary: Vocabulary | None = None,
    whitespace: Whitespace = "flexible",
    key_order: KeyOrder = "declared",
    extra_keys: ExtraKeys = "allow",
) -> Snapshot:
    """Compile a parsed JSON Schema, or the text of a `"regex"`. Whatever is wrong with it is a `GrammarError`.

    The snapshot works with any vocabulary. Giving one saves its matchers their slowest first masks.
    """
    try:
        options = Options(whitespace=whitespace, key_order=key_order, extra_keys=extra_keys)
    except ValidationError as error:
        raise GrammarError(describe(error)[1]) from None
    snapshot = lower(source, kind, options, {})
    return snapshot if vocabulary is None else warming.warm(snapshot, vocabulary, warming.LIGHT)


def lower(source: Any, kind: str, options: Options, references: Mapping[str, Any]) -> Snapshot:
    """`references` are the other documents that a schema may refer to, by URI."""
    try:
        match kind:
            case "json_schema":
                return lower_schema(source, options, references)
            case "regex":
                return _lower_regex(source)
    except RecursionError:
        raise GrammarError("the grammar is past the limit on nesting") from None
    raise GrammarError(f"grammars of kind {kind!r} are not supported; the kinds are 'json_schema' and 'regex'")


def _lower_regex(source: Any) -> Snapshot:
    if not isinstance(source, str):
        raise GrammarError("a regex must be a string")
    limits.SOURCE.check(len(source))
    builder = Builder()
    rule = builder.rule()
    rule.edge(START, builder.lexeme(as_utf8(regex_dfa(source))), rule.node(final=True))
    return builder.build()
