"""Checks the names of subjects, labels and versions. Every name from outside passes through here before SQL sees it."""

import re

from compiler_service.registry.errors import Code, RegistryError

LATEST = "latest"
MAX_ID = 2**31 - 1
_LABEL = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")


def parse_id(text: str) -> int | None:
    """Parse a version number or a schema id. Return None if the text is neither."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 11 and 0 < int(text) <= MAX_ID else None


def is_label(text: str) -> bool:
    return text != LATEST and bool(_LABEL.fullmatch(text))


def subject_of(text: str) -> str:
    """Return the text if it may name a subject, or raise a `RegistryError`."""
    if not (0 < len(text) <= 255 and text.isprintable()) or "#" in text:
        raise RegistryError(Code.INVALID_SUBJECT, "a subject is 1 to 255 printable characters, and has no '#'")
    return text


def label_of(text: str) -> str:
    """Return the text if it may be a label, or raise a `RegistryError`."""
    if not is_label(text):
        rule = "a label is a letter and up to 63 more letters, digits, '_', '.' or '-', and is not 'latest'"
        raise RegistryError(Code.INVALID_VERSION, rule)
    return text


def selector_of(text: str) -> str:
    """Normalise what selects a version: a number, `latest` (also written `-1`) or a label."""
    if text in (LATEST, "-1"):
        return LATEST
    if number := parse_id(text):
        return str(number)
    if is_label(text):
        return text
    raise RegistryError(Code.INVALID_VERSION, f"the version '{text}' is not a positive integer, 'latest' or a label")
