"""What may name a subject or a version. Every name from outside passes through here before it reaches SQL."""

import re

from compiler_service.registry.errors import Code, RegistryError

LATEST = "latest"
MAX_ID = 2**31 - 1
_LABEL = re.compile(r"[A-Za-z][A-Za-z0-9_.-]{0,63}")


def parse_id(text: str) -> int | None:
    """A version number or schema id, if the text is one."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 11 and 0 < int(text) <= MAX_ID else None


def is_label(text: str) -> bool:
    return text != LATEST and bool(_LABEL.fullmatch(text))


def subject_of(text: str) -> str:
    if not (0 < len(text) <= 255 and text.isprintable()) or "#" in text:
        raise RegistryError(Code.INVALID_SUBJECT, "a subject is 1 to 255 printable characters, and has no '#'")
    return text


def label_of(text: str) -> str:
    if not is_label(text):
        rule = "a label is a letter and up to 63 more letters, digits, '_', '.' or '-', and is not 'latest'"
        raise RegistryError(Code.INVALID_VERSION, rule)
    return text


def selector_of(text: str) -> str:
    """A number, `latest` or a label, in its one spelling."""
    if text in (LATEST, "-1"):
        return LATEST
    if number := parse_id(text):
        return str(number)
    if is_label(text):
        return text
    raise RegistryError(Code.INVALID_VERSION, f"the version '{text}' is not a positive integer, 'latest' or a label")
