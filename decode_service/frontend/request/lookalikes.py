"""Tells whether a field that the server does not read asks for a constraint, by the kind of its name and its value.

It errs toward yes. A harmless field that is refused costs its sender one edit, while a constraint that is ignored
returns free text that looks like success.
"""

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from guiderail_shared.grammar.source import REGISTRY_SCHEME

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_LONGEST_NAME, _LONGEST_REGEX, _LONGEST_JSON = 64, 100, 1 << 20

# These are searched for in a name's words, in lower case with a space between each two.
_CONSTRAINT = re.compile(
    r"guid(ed|ance)|grammar|regex|schema|constrain|structur(ed|al)|\b([eg]?bnf|lark|json)\b"
    r"|^registry$|response ?model|(tool|function) (choice|calling)|logits? ?processor"
    r"|\b((dis)?allow|ban|bad|block|forbid|force|suppress|valid|permit|(white|black) ?list)\w* ?"
    r"(token|word|string|phrase|char|value|output|answer|response|label|tool|function)"
)
_FORMAT = re.compile(r"format|\bmime|\b(output|response|mode)\b|^type$")
_OPTIONS = re.compile(
    r"\b(choices?|enum|options|(one|any) of|select|candidates|(dis)?allowed|banned|forbidden"
    r"|(allow|deny|block|white|black) ?list)$"
)
_PATTERN = re.compile(r"\b(pattern|choice)s?$")
_SETTING = re.compile(r"\b(backend|engine|version|scale|timeout)$")  # Such a field is only about constraints.
_FIELDS = ("guidedchoice", "guidedgrammar", "guidedregex", "grammar", "regex", "structuredoutputs", "toolchoice")

_FORMAT_NAME = re.compile(r"(?i)(\w+/(x[.-])?)?(json|ya?ml|xml|csv|toml|enum|regex|grammar|structur)\w*")
_GRAMMAR = re.compile(rf"\s*([\w-]+\s*::=|\??start\s*:.*[\"/]|%llguidance|{REGISTRY_SCHEME}[^/]+/|\^.*\$\Z)", re.DOTALL)
_REGEX = re.compile(r"(\[[^][]*\w-\w[^][]*\]|\\[dws])[+*{]")  # A repeated class of characters.
_NO_OP_VALUES: tuple[Any, ...] = (None, False, "", "text", "none", "auto", [], {}, {"type": "text"})

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_ANNOTATIONS = ("$schema", "$id", "$comment", "title", "description", "default", "examples")
_KEYWORD = re.compile(
    r"type|enum|const|format|pattern|required|items|contains|not|if|then|else|propertyNames|definitions"
    r"|(\$|min|max|exclusive|dependen|content).+|.*(Of|Items|[pP]roperties)"
)


def is_named_as_constraint(name: str, value: Any) -> bool:
    """Tell whether a field has the name of a constraint, and a value that such a constraint could have."""
    if is_no_op(value):
        return False
    words = _words(name[-_LONGEST_NAME:])
    if _SETTING.search(words):
        return False
    if _CONSTRAINT.search(words) or (not isinstance(value, int) and _is_misspelt(words)):
        return True
    match value:
        case str():
            return bool(_PATTERN.search(words) or (_FORMAT.search(words) and _FORMAT_NAME.fullmatch(value)))
        case list():
            return bool(_OPTIONS.search(words)) and not isinstance(value[0], dict)
    return isinstance(value, dict) and words.endswith("format")


def is_constraint(value: Any) -> bool:
    """Tell whether a value is a JSON Schema, a grammar, a regex or a reference to one, whatever its name."""
    if isinstance(value, str):
        return bool(_GRAMMAR.match(value) or _REGEX.search(value[:_LONGEST_REGEX]))
    return _is_schema(value)


def wrapped_in(schema: Any) -> str | None:
    """Find the key under which a wrapper seems to hold the schema that was meant.

    A wrapper such as `{"schema": {...}}` has no keyword, so as a schema it would allow anything.
    """
    if not isinstance(schema, dict) or any(_KEYWORD.fullmatch(key) for key in schema if key not in _ANNOTATIONS):
        return None
    members = ((key, value) for key, value in schema.items() if key not in _ANNOTATIONS and isinstance(value, dict))
    return next((key for key, value in members if _is_schema(value) or is_named_as_constraint(key, value)), None)


def unquoted(value: Any) -> Any:
    """Return the object that a string holds as JSON, or else the value itself."""
    if isinstance(value, str) and len(value) < _LONGEST_JSON and value.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def is_no_op(value: Any) -> bool:
    """Tell whether a value asks for nothing, whatever its field is named."""
    return value in _NO_OP_VALUES


def _is_schema(value: Any) -> bool:
    match value:
        case {"$schema": str()} | {"$ref": str()} | {"const": _} | {"enum": list()}:
            return True
        case {"anyOf": list()} | {"oneOf": list()} | {"allOf": list()}:
            return True
        case {"properties": dict(members)} if members and all(isinstance(one, dict) for one in members.values()):
            return True
        case {"type": str(kind) | [str(kind), *_]} if kind.lower() in _TYPES:
            # A typed datum, such as a trace's `{"type": "string", "value": "a"}`, has a key that no schema has.
            return 2 * sum(key in _ANNOTATIONS or bool(_KEYWORD.fullmatch(key)) for key in value) > len(value)
    return False


@lru_cache(maxsize=1_024)
def _words(name: str) -> str:
    return " ".join(_WORD.findall(name)).lower()


def _is_misspelt(words: str) -> bool:
    return not _NEAR_FIELDS.isdisjoint(_deletions(words.replace(" ", "")))


def _deletions(word: str) -> set[str]:
    """Return a word, and all that lack one of its letters. Two words one typo apart have one of these in common."""
    return {word[:at] + word[at + 1 :] for at in range(len(word) + 1)}


_NEAR_FIELDS = {near for name in _FIELDS for near in _deletions(name)}
