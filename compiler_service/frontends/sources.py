"""Reads a grammar as a person saved or sent it. However it was encoded, the same content gives the same `Source`."""

import json
import re
from collections import Counter
from typing import Any, Literal

from compiler_service.errors import GrammarError, location_in
from compiler_service.frontends import yaml_text
from guiderail_shared.grammar.source import Kind, Source, escape_surrogates
from guiderail_shared.runtime.validation import parse_json

SchemaType = Literal["JSON", "LARK", "GUIDANCE", "GBNF", "REGEX"]
KINDS: dict[str, Kind] = {
    "JSON": "json_schema",
    "LARK": "lark",
    "GUIDANCE": "guidance",
    "GBNF": "gbnf",
    "REGEX": "regex",
}
_BOM = "\ufeff"
_WRAPPER_KEYS = {"schema", "schemaType", "references", "name", "strict", "description"}  # Confluent's and OpenAI's.
_LINE_END = re.compile(r"\r+\n|\r")
_BLANK_LINES_AT_END = re.compile(r"\n[ \t\n]*\Z")
_LIKE_JSON = re.compile(r"[\s\ufeff]*[{\[/]")  # A slash starts a comment, of which JSON's message says more.
_COMMENT_OR_COMMA = re.compile(r"(?P<comment>//|/\*|#)|,?\s*[}\]]")


def read_source(data: bytes, schema_type: str) -> Source:
    """Decode a grammar's file, in UTF-8, UTF-16 or UTF-32, to a `Source`. `JSON` covers YAML. Raises `GrammarError`."""
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        read = error.object[: error.start].decode(encoding, "replace")
        reason = f"the file is not {encoding.removesuffix('-sig').upper()} text; save it as UTF-8"
        raise GrammarError(reason, location_in(read, len(read))) from None
    text = _LINE_END.sub("\n", text.lstrip(_BOM))
    return read_content(_BLANK_LINES_AT_END.sub("", text) if schema_type == "REGEX" else text, schema_type)


def read_content(content: Any, schema_type: str) -> Source:
    """Normalise a grammar's text, or a JSON Schema that is already parsed, to a `Source`. Raises `GrammarError`."""
    if schema_type not in KINDS:
        raise GrammarError(f"the schema type '{schema_type}' is not one of {', '.join(KINDS)}")
    if isinstance(content, str) and not (content if schema_type == "REGEX" else content.strip()):
        raise GrammarError("the schema is empty")
    if schema_type == "JSON":
        return _schema(content)
    if not isinstance(content, str):
        raise GrammarError(f"a schema of type {schema_type} must be a string")
    text = content if schema_type == "REGEX" else _LINE_END.sub("\n", content.lstrip(_BOM)).rstrip(" \t\n") + "\n"
    if "\0" in text:
        raise GrammarError(r"the grammar holds a NUL character; write it as \x00", location_in(text, text.index("\0")))
    return Source(kind=KINDS[schema_type], text=escape_surrogates(text))


def may_be_yaml(text: str) -> bool:
    """Tell whether a schema's text is to be read as YAML, which it is unless it starts as JSON or a comment does."""
    return not _LIKE_JSON.match(text)


def _schema(content: Any) -> Source:
    try:
        if isinstance(content, str):
            text = content.lstrip(_BOM)
            content = _from_json(yaml_text.as_json(text) if may_be_yaml(text) else text)
        if not isinstance(content, dict | bool):
            raise GrammarError("a schema must be an object or a boolean, in JSON or YAML", "")
        if isinstance(content, dict) and "schema" in content and _WRAPPER_KEYS.issuperset(content):
            raise GrammarError("this wraps a schema, and as one it would allow any value; give only its 'schema'", "")
        return Source.of_schema(content)
    except RecursionError:
        raise GrammarError("the grammar is past the limit on nesting") from None


def _from_json(text: str) -> Any:
    try:
        schema = parse_json(text)
    except json.JSONDecodeError as error:
        hint = ""
        if found := _COMMENT_OR_COMMA.match(text, error.pos):
            is_trailing = text[error.pos] == "," or text[: error.pos].rstrip().endswith(",")
            hint = "; JSON has no comments" if found["comment"] else "; remove the last comma" * is_trailing
        raise GrammarError(f"the schema is not valid JSON: {error.msg}{hint}", (error.lineno, error.colno)) from None
    except ValueError as error:
        raise GrammarError(f"the schema is not valid JSON: {error}") from None
    json.loads(text, object_pairs_hook=_refuse_repeats)
    return schema


def _refuse_repeats(members: list[tuple[str, Any]]) -> None:
    if len(dict(members)) < len(members):
        ((key, _),) = Counter(key for key, _ in members).most_common(1)
        raise GrammarError(f"an object has the key {json.dumps(key)} twice; keep one")
