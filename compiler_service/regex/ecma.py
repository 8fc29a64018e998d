"""Rewrites the syntax that only ECMA-262 has into Python's."""

import re

from compiler_service import limits
from compiler_service.automata import charset
from compiler_service.regex import classes

_ESCAPE = re.compile(
    r"""\\(?:
        (?P<sign>[pP])(?:\{(?P<property>[\w=\ &-]+)\}|(?P<letter>[A-Z]))
      | u\{(?P<point>[0-9a-fA-F]{1,6})\}
      | u(?P<high>[dD][89abAB][0-9a-fA-F]{2})\\u(?P<low>[dD][c-fC-F][0-9a-fA-F]{2})
      | c(?P<control>[A-Za-z])
      | .
    )""",
    re.VERBOSE | re.DOTALL,
)
_PIECE = re.compile(
    rf"(?P<escape>{_ESCAPE.pattern}) | \[(?P<negated>\^?)(?P<members>(?:\\.|[^\]\\])*)(?P<closed>\])? | \(\?<[\w$]+>",
    re.VERBOSE | re.DOTALL,
)
# Beside a class such as \w, a dash is itself and makes no range.
_MEMBER = re.compile(r"\\[dDsSwW]-|-(?=\\[dDsSwWpP])|\\.|[\[&|~]", re.DOTALL)


def to_python(pattern: str) -> str:
    return _PIECE.sub(_piece, pattern)


def _piece(piece: re.Match[str]) -> str:
    if piece["escape"]:
        return f"[{_escape(piece)}]" if piece["sign"] else _escape(piece)
    if piece["members"] is None:
        return "(?:"
    if not piece["closed"]:  # Matching it anyway saves a scan to the end from every later bracket.
        return piece[0]
    if not piece["members"]:
        return f"[{'' if piece['negated'] else '^'}{classes.as_class_text(charset.EVERYTHING)}]"
    return f"[{piece['negated']}{_ESCAPE.sub(_escape, _MEMBER.sub(_member, piece['members']))}]"


def _member(member: re.Match[str]) -> str:
    text = member[0]
    return text if len(text) == 2 else f"{text[:-1]}\\{text[-1]}"


def _escape(escape: re.Match[str]) -> str:
    if escape["sign"]:
        chars = classes.unicode_property(escape["property"] or escape["letter"])
        limits.spend(10 * len(chars))  # Each range is written out here, and then parsed.
        return classes.as_class_text(chars if escape["sign"] == "p" else charset.complement(chars))
    if escape["point"]:
        return rf"\U{int(escape['point'], 16):08x}"
    if escape["high"]:
        return rf"\U{ord(bytes.fromhex(escape['high'] + escape['low']).decode('utf-16-be')):08x}"
    if escape["control"]:
        return rf"\x{ord(escape['control']) % 32:02x}"
    return r"\Z" if escape[0] == r"\z" else escape[0]
