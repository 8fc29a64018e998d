"""What is to be compiled and how, and the hashes that name it.

Property order is meaning, so a schema's text is only stripped of whitespace, and its keys are never sorted.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from guiderail_shared.grammar.snapshot import FORMAT_VERSION
from guiderail_shared.grammar.syntax import ArgumentSyntax

COMPILER_VERSION = 1  # Raise it when the same source should compile to a different language.
EDITION = f"{COMPILER_VERSION}.{FORMAT_VERSION}"
REGISTRY_SCHEME = "registry:"
DATA_KEYWORDS = ("const", "enum", "default", "examples")  # In these, a `$ref` is only a key.
NAMED_SCHEMAS = ("properties", "patternProperties", "dependencies", "dependentSchemas", "definitions", "$defs")

Kind = Literal["json_schema", "regex", "choice", "lark", "guidance", "gbnf", "frame"]
Whitespace = Literal["flexible", "spaced", "compact"]
KeyOrder = Literal["declared", "any", "auto"]
ExtraKeys = Literal["allow", "declared", "auto"]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Tail(FrozenModel):
    """Names the properties of a relaxed tail: `fields`, and those marked `x-relaxed`.

    If there are none and a tail `is_needed`, the last property is relaxed.
    """

    fields: tuple[str, ...] = ()
    is_needed: bool = True


class CompileOptions(FrozenModel):
    """How JSON is written. The defaults are those under which the registry judges and measures a schema."""

    whitespace: Whitespace = "spaced"
    key_order: KeyOrder = "declared"
    extra_keys: ExtraKeys = "auto"
    tail: Tail | None = None
    is_shown: bool = False  # Whether the snapshot also holds its source, for a prompt.
    is_served: bool = False  # If so, a pattern or a format allows no needless escape, and the snapshot has an outline.
    syntax: ArgumentSyntax | None = None  # For a tool whose arguments are written in something other than JSON.


SERVED = CompileOptions(whitespace="flexible", key_order="auto", is_served=True)  # A decoder's defaults.


class Source(FrozenModel):
    """A grammar's text, and the notation that it is in."""

    kind: Kind
    text: str

    @classmethod
    def of_schema(cls, schema: Any, kind: Kind = "json_schema") -> Self:
        return cls(kind=kind, text=escape_surrogates(json.dumps(schema, ensure_ascii=False, separators=(",", ":"))))

    def parsed(self) -> Any:
        """Return the source in the form that `compile_grammar` takes."""
        return json.loads(self.text) if self.kind in ("json_schema", "choice") else self.text

    def references(self) -> list[str]:
        """List the registered versions that a schema names, as `subject/version`."""
        if self.kind != "json_schema" or f'"{REGISTRY_SCHEME}' not in self.text:
            return []
        return list(dict.fromkeys(_references(json.loads(self.text))))

    def digest(self, resolved: Mapping[str, "Version"]) -> str:
        """Hash the source together with all that it refers to."""
        targets = (f"{name} {one.reference} {one.digest}" for name, one in sorted(resolved.items()))
        return _hash(self.kind, self.text, *targets)


class Version(FrozenModel):
    """A numbered version of a subject, with the digest of its source."""

    subject: str
    version: int
    kind: Kind
    digest: Digest

    @property
    def reference(self) -> str:
        return f"{self.subject}/{self.version}"


class Binding(FrozenModel):
    """What a reference such as `ticket/3` or `ticket/production` has named since the change with this `sequence`."""

    reference: str
    sequence: int
    version: Version | None


def snapshot_key(digest: str, options: CompileOptions, fingerprint: str) -> str:
    """Return the hash that names a snapshot.

    Of the model, only the vocabulary's fingerprint bears on it. An empty one names the snapshot with no warm masks.
    """
    # Snapshots that were stored before these options existed keep their names.
    unset = {name for name in ("is_served", "syntax") if not getattr(options, name)}
    return _hash(digest, options.model_dump_json(exclude=unset), fingerprint, EDITION)


def escape_surrogates(text: str) -> str:
    """Escape lone surrogates, which have no UTF-8. The escapes mean the same in JSON and in a regex."""
    return text.encode(errors="backslashreplace").decode()


def _references(schema: Any) -> Iterator[str]:
    pending = [schema]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            target = value.get("$ref")
            if isinstance(target, str) and target.startswith(REGISTRY_SCHEME):
                yield escape_surrogates(target).removeprefix(REGISTRY_SCHEME).partition("#")[0]
            for keyword, inner in value.items():
                if keyword in NAMED_SCHEMAS and isinstance(inner, dict):
                    pending += inner.values()
                elif keyword not in DATA_KEYWORDS:
                    pending.append(inner)
        elif isinstance(value, list):
            pending += value


def _hash(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
