"""Thompson's construction over the tree that Python's regex parser gives."""

import re
import warnings
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from compiler_service.automata import charset
from compiler_service.automata.dfa import Dfa
from compiler_service.automata.nfa import Anchor, Nfa
from compiler_service.errors import GrammarError
from compiler_service.regex import classes, ecma

_ANCHORS = {
    "AT_BEGINNING": Anchor.START,
    "AT_BEGINNING_STRING": Anchor.START,
    "AT_END": Anchor.END,
    "AT_END_STRING": Anchor.END,
}
_UNENFORCED = {
    "ASSERT": "a lookaround",
    "ASSERT_NOT": "a lookaround",
    "FAILURE": "a lookaround",
    "AT": "a word boundary",
    "ATOMIC_GROUP": "an atomic group",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}


@lru_cache(maxsize=512)
def regex_dfa(source: str) -> Dfa:
    """The texts that `re.fullmatch(source, text)` accepts."""
    nfa = Nfa()
    tree = _parse(source, with_position=True)
    return nfa.determinize(_Lowering(nfa, is_ecma=False).sequence(tree, 0, tree.state.flags))


@lru_cache(maxsize=512)
def pattern_dfa(source: str) -> Dfa:
    """The texts in which a JSON Schema `pattern` finds a match."""
    nfa = Nfa()
    translated = ecma.to_python(source)
    tree = _parse(translated, with_position=translated == source)
    start, final = nfa.state(), nfa.state()
    nfa.read(0, charset.EVERYTHING, 0)
    nfa.skip(0, start)
    nfa.skip(_Lowering(nfa, is_ecma=True).sequence(tree, start, tree.state.flags), final)
    nfa.read(final, charset.EVERYTHING, final)
    return nfa.determinize(final)


def _parse(source: str, *, with_position: bool) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parser.parse(source)
    except re.error as error:
        raise GrammarError(f"the regex is broken: {error if with_position else error.msg}") from None
    except (OverflowError, ValueError) as error:
        raise GrammarError(f"the regex is broken: {error}") from None


class _Lowering:
    """Each method adds a piece that begins at `start`, adds no way back to it, and returns the state where it ends."""

    def __init__(self, nfa: Nfa, *, is_ecma: bool) -> None:
        self._nfa = nfa
        self._is_ecma = is_ecma
        self._chars: dict[object, charset.CharSet] = {}

    def sequence(self, nodes: Any, start: int, flags: int) -> int:
        for op, value in nodes:
            start = self._node(str(op), value, start, flags)
        return start

    def _node(self, op: str, value: Any, start: int, flags: int) -> int:
        if op == "SUBPATTERN":
            _, added, removed, body = value
            return self.sequence(body, start, (flags | added) & ~removed)
        end = self._nfa.state()
        match op:
            case "LITERAL" | "NOT_LITERAL" | "IN" | "ANY":
                self._nfa.read(start, self._characters(op, value, flags), end)
            case "BRANCH":
                for branch in value[1]:
                    self._nfa.skip(self.sequence(branch, start, flags), end)
            case "MAX_REPEAT" | "MIN_REPEAT":  # Laziness picks among matches; it does not change which texts match.
                self._repeat(value, start, end, flags)
            case "AT" if str(value) in _ANCHORS:
                self._nfa.anchor(start, _ANCHORS[str(value)], end)
            case _:
                raise GrammarError(f"the regex has {_UNENFORCED.get(op, op)}, which cannot be enforced")
        return end

    def _repeat(self, repetition: tuple[int, int, Any], start: int, end: int, flags: int) -> None:
        least, most, body = repetition
        unbounded = most == _parser.MAXREPEAT
        for done in range(max(least, 1) if unbounded else most):
            if done >= least:
                self._nfa.skip(start, end)
            entry = self._nfa.state()
            self._nfa.skip(start, entry)
            start = self.sequence(body, entry, flags)
        if unbounded:
            self._nfa.skip(start, entry)
        self._nfa.skip(start, end)

    def _characters(self, op: str, value: Any, flags: int) -> charset.CharSet:
        parts = tuple(value) if op == "IN" else (("LITERAL", value),)
        key = op, parts, flags
        if key not in self._chars:
            self._chars[key] = (
                classes.dot(flags, ecma=self._is_ecma)
                if op == "ANY"
                else classes.members(parts, flags, ecma=self._is_ecma, negated=op == "NOT_LITERAL")
            )
        return self._chars[key]
