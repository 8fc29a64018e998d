"""Reads a user's text files, and makes a request of a grammar file or a registered version."""

import json
import re
from contextlib import suppress
from pathlib import Path

from guiderail.commands.common import CommandError, needing_extra, say
from guiderail.exchanges import schema_type, subject_url, version_of
from guiderail.http import Http, Json

UNDECODED = re.compile("[\udc80-\udcff]")  # What stands for a byte that was not text.
_DECODED = re.compile("[\x80-\udc7f\udd00-\U0010ffff]")
_BLANK_LINES_AT_END = re.compile(r"\n[ \t\n]*\Z")
_WRAPPER_KEYS = {"schema", "schemaType", "references", "name", "strict", "description"}  # Confluent's and OpenAI's.


def read_text(path: Path, encoding: str | None = None) -> str:
    return decoded(path.read_bytes(), str(path), encoding)


def decoded(data: bytes, name: str, encoding: str | None = None) -> str:
    """Decode a file's bytes, with `\\n` for line ends.

    With no encoding given, a file that has bytes beyond ASCII, none of them UTF-8, is read as Windows-1252.
    """
    try:
        text = data.decode(encoding or json.detect_encoding(data), "surrogateescape")
    except (LookupError, UnicodeError) as error:
        raise CommandError(f"{name}: {error}") from None
    if not encoding and UNDECODED.search(text) and not _DECODED.search(text):
        say(f"{name} is not UTF-8, so it is read as Windows-1252", stderr=True)
        text = data.decode("cp1252", "surrogateescape")
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff"))


def constraint_of(schema: Path | None, registry: str | None) -> Json:
    """Build `structured_outputs` from `--schema` or `--registry`.

    A schema goes as text, for the server to read exactly.
    """
    if schema and registry:
        raise CommandError("give --schema or --registry, not both")
    if not schema:
        return {"registry": registry} if registry else {}
    kind = schema_type(schema).lower()
    if schema.suffix.lower() not in (".yaml", ".yml"):
        return {kind: _grammar_text(schema, kind)}
    with needing_extra("compiler"):
        from compiler_service import GrammarError
        from compiler_service.frontends.sources import read_source
    try:
        return {kind: read_source(schema.read_bytes(), "JSON").text}
    except GrammarError as error:
        raise CommandError(f"{schema}: {error}") from None


def pinned_version(reference: str, registry_url: str, api_key: str | None) -> tuple[str, str | None]:
    """Resolve a reference to a numbered version, so that one output never mixes two.

    Return that, and its text if it is a JSON Schema.
    """
    subject, _, version = reference.rpartition("/")
    if not subject:
        raise CommandError(f"--registry takes SUBJECT/VERSION, such as {reference}/latest")
    found = Http(api_key, 60).call("GET", f"{subject_url(registry_url, subject)}/versions/{version}")
    return version_of(found).reference, found["schema"] if found["schemaType"] == "JSON" else None


def _grammar_text(path: Path, kind: str) -> str:
    """Read a grammar, and refuse the mistakes that a server would take for one that allows anything, or nothing."""
    text = read_text(path)
    if not (text := _BLANK_LINES_AT_END.sub("", text) if kind == "regex" else text.rstrip("\n")):
        raise CommandError(f"{path} is empty")
    with suppress(ValueError, RecursionError):  # The server says what is wrong with it.
        match kind, json.loads(text):
            case "json", {"schema": _} as wrapper if _WRAPPER_KEYS.issuperset(wrapper):
                raise CommandError(
                    f"{path} wraps a schema, and as one it would allow any value; give only its 'schema'"
                )
    return text


def messages_of(prompt: str | list[Json], system: str | None) -> list[Json]:
    asked = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return [{"role": "system", "content": system}, *asked] if system else asked
