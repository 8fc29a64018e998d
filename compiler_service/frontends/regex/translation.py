"""Rewrites what Python's parser cannot read: Unicode properties, and the syntax that only ECMA-262 has."""

import re

from compiler_service import limits
from compiler_service.automata import charset
from compiler_service.errors import GrammarError
from compiler_service.frontends.regex import classes

_PROPERTY = r"(?P<sign>[pP])(?:\{(?P<property>\^?[\w=:\ &-]+)\}|(?P<letter>[A-Z]))"
_ESCAPE = re.compile(
    rf"\\(?:{_PROPERTY}"
    r"""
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
_PYTHON_PIECE = re.compile(  # Here a bracket that comes first in a class is a member.
    rf"\\{_PROPERTY} | \\. | \(\?\#[^)]*\) | (?P<opening>\[\^?\]?)(?P<members>(?:\\.|[^\]\\])*)", re.VERBOSE | re.DOTALL
)
_PYTHON_MEMBER = re.compile(rf"(?P<before>-?)\\{_PROPERTY}(?P<after>-?)|\\.", re.DOTALL)
_POSIX_CLASS = re.compile(r"(?<!\\)\[:\^?(?P<name>[a-z]+):$")  # Its own bracket has ended the class that holds it.
POSIX_MEMBERS = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t-\r",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
}


def from_ecma(pattern: str) -> str:
    """Rewrite an ECMA-262 pattern in Python's syntax."""
    return _PIECE.sub(_piece, pattern)


def from_python(source: str) -> str:
    """Write out the Unicode properties, such as `\\p{L}`, in a regex that is otherwise in Python's syntax."""
    return _PYTHON_PIECE.sub(_python_piece, source)


def _python_piece(piece: re.Match[str]) -> str:
    if piece["opening"]:
        _refuse_posix_class(piece["members"])
        return piece["opening"] + _PYTHON_MEMBER.sub(_python_member, piece["members"])
    return f"[{'^' * (piece['sign'] == 'P')}{_property(piece)}]" if piece["sign"] else piece[0]


def _python_member(member: re.Match[str]) -> str:
    if not member["sign"]:
        return member[0]
    before, after = (r"\-" * len(member[side]) for side in ("before", "after"))
    return before + _property(member, is_negated=member["sign"] == "P") + after


def _refuse_posix_class(members: str) -> None:
    """Refuse a POSIX class.

    Python and ECMA-262 would take `[[:digit:]]` for one of `[:digt` and then a bracket, which nobody means.
    """
    if (found := _POSIX_CLASS.search(members)) and (hint := POSIX_MEMBERS.get(found["name"])):
        raise GrammarError(f"the regex has the POSIX class [:{found['name']}:], which is not read; write it as {hint}")


def _property(escape: re.Match[str], *, is_negated: bool = False) -> str:
    """Write the characters that have a Unicode property as the inside of a bracketed class."""
    chars = classes.unicode_property(escape["property"] or escape["letter"])
    limits.spend(10 * len(chars))  # Each range is written out here, and then parsed.
    return classes.as_class_text(charset.complement(chars) if is_negated else chars)


def _piece(piece: re.Match[str]) -> str:
    if piece["escape"]:
        return f"[{_escape(piece)}]" if piece["sign"] else _escape(piece)
    if piece["members"] is None:
        return "(?:"
    if not piece["closed"]:  # Matching it anyway saves a scan to the end from every later bracket.
        return piece[0]
    _refuse_posix_class(piece["members"])
    if not piece["members"]:
        return f"[{'' if piece['negated'] else '^'}{classes.as_class_text(charset.EVERYTHING)}]"
    return f"[{piece['negated']}{_ESCAPE.sub(_escape, _MEMBER.sub(_member, piece['members']))}]"


def _member(member: re.Match[str]) -> str:
    text = member[0]
    return text if len(text) == 2 else f"{text[:-1]}\\{text[-1]}"


def _escape(escape: re.Match[str]) -> str:
    if escape["sign"]:
        return _property(escape, is_negated=escape["sign"] == "P")
    if escape["point"]:
        return rf"\U{int(escape['point'], 16):08x}"
    if escape["high"]:
        return rf"\U{ord(bytes.fromhex(escape['high'] + escape['low']).decode('utf-16-be')):08x}"
    if escape["control"]:
        return rf"\x{ord(escape['control']) % 32:02x}"
    return r"\Z" if escape[0] == r"\z" else escape[0]
