"""Reads a regex with Python's own parser, and settles what its flags and its flavor make each part mean."""

import re
import warnings
from functools import cache
from re import _parser
from typing import Any, NoReturn

from compiler_service.errors import GrammarError
from compiler_service.frontends.regex import classes, translation
from compiler_service.frontends.regex.classes import Flavor
from compiler_service.frontends.regex.tree import Branch, Chars, End, Lookaround, Nodes, Repeat, Start
from guiderail_shared.grammar.bounds import UNBOUNDED

_BOUNDARIES = {
    "AT_BOUNDARY": r"(?<=\w)(?!\w)|(?<!\w)(?=\w)",
    "AT_NON_BOUNDARY": r"(?<=\w)(?=\w)|(?<!\w)(?!\w)(?:(?<=[\s\S])|(?=[\s\S]))",
}
_ECMA_NON_BOUNDARY = r"(?<=\w)(?=\w)|(?<!\w)(?!\w)"  # Unlike Python's, it matches in the empty text.
_LINE_ANCHORS = {"AT_BEGINNING": r"\A|(?<=\n)", "AT_END": r"\Z|(?=\n)"}
_UNENFORCED = {
    "ATOMIC_GROUP": "an atomic group",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}


def read_regex(source: str, *, stands_alone: bool = True) -> Nodes:
    """Read Python's syntax, with Unicode properties. If it `stands_alone`, errors have their place in it."""
    translated = translation.from_python(source)
    try:
        tree = _parse(translated)
    except re.error as error:
        has_place = stands_alone and translated == source and error.pos is not None
        place = (error.lineno, error.colno) if has_place else None
        raise GrammarError(f"the regex is broken: {error.msg}", place) from None
    return _Reader().sequence(tree, tree.state.flags, Flavor.PYTHON)


def read_pattern(source: str, loose: bool) -> Nodes:
    """Read ECMA-262's syntax, for what every validator matches or, if `loose`, for what some validator does."""
    translated = translation.from_ecma(source)
    try:
        tree = _parse(translated)
    except re.error as error:
        raise GrammarError(f"the regex is broken: {error if translated == source else error.msg}") from None
    return _Reader().sequence(tree, tree.state.flags, Flavor.EITHER if loose else Flavor.BOTH)


def refuse(what: str) -> NoReturn:
    """Raise the `GrammarError` for a construct that cannot be enforced."""
    raise GrammarError(f"the regex has {what}, which cannot be enforced")


def _parse(source: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parser.parse(source)
    except (OverflowError, ValueError) as error:
        raise GrammarError(f"the regex is broken: {error}") from None


_parse_once = cache(_parse)


class _Reader:
    def __init__(self) -> None:
        self._known: dict[object, Nodes] = {}  # Classes and anchors, which can be costly and often come again.

    def sequence(self, parsed: Any, flags: int, flavor: Flavor) -> Nodes:
        return tuple(node for op, value in parsed for node in self._nodes(str(op), value, flags, flavor))

    def _nodes(self, op: str, value: Any, flags: int, flavor: Flavor) -> Nodes:
        match op:
            case "LITERAL" | "NOT_LITERAL" | "IN" | "ANY" | "AT":
                key = op, tuple(value) if op == "IN" else value, flags, flavor
                if key not in self._known:
                    self._known[key] = self._anchor(str(value), flags, flavor) if op == "AT" else _characters(*key)
                return self._known[key]
            case "SUBPATTERN":
                _, added, removed, body = value
                flags = ((flags & ~re.ASCII if added & re.UNICODE else flags) | added) & ~removed
                return self.sequence(body, flags, flavor)
            case "BRANCH":
                return (Branch(tuple(self.sequence(option, flags, flavor) for option in value[1])),)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = value
                return (Repeat(self.sequence(body, flags, flavor), least, min(most, UNBOUNDED), op == "MIN_REPEAT"),)
            case "ASSERT" | "ASSERT_NOT":
                (direction, body), is_negated = value, op == "ASSERT_NOT"
                if direction < 0 and flavor is Flavor.PYTHON and len(set(body.getwidth())) > 1:
                    raise GrammarError("the regex is broken: a lookbehind must have a fixed width")
                nodes = self.sequence(body, flags, flavor.negated() if is_negated else flavor)
                return (Lookaround(nodes, direction > 0, is_negated),)
            case "FAILURE":
                return (Chars(()),)
        refuse(_UNENFORCED.get(op, op))

    def _anchor(self, name: str, flags: int, flavor: Flavor) -> Nodes:
        if name == "AT_NON_BOUNDARY" and flavor is Flavor.EITHER:
            return self.sequence(_parse_once(_ECMA_NON_BOUNDARY), flags, flavor)
        if same := (_BOUNDARIES | (_LINE_ANCHORS if flags & re.MULTILINE else {})).get(name):
            return self.sequence(_parse_once(same), flags, flavor)
        return (Start() if name.startswith("AT_BEGINNING") else End(name == "AT_END" and flavor is not Flavor.BOTH),)


def _characters(op: str, value: Any, flags: int, flavor: Flavor) -> Nodes:
    if op == "ANY":
        return (Chars(classes.dot(flags, flavor)),)
    parts = value if op == "IN" else (("LITERAL", value),)
    return (Chars(classes.members(parts, flags, flavor, negated=op == "NOT_LITERAL")),)
