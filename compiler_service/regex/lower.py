"""Thompson's construction over the tree that Python's regex parser gives."""

import re
import warnings
from functools import cache, lru_cache
from re import _parser
from typing import Any, NoReturn

from compiler_service.automata import charset, dfa
from compiler_service.automata.dfa import Dfa
from compiler_service.automata.nfa import Ahead, AtStart, Behind, Guard, Nfa
from compiler_service.automata.subsets import any_match, first_match
from compiler_service.errors import GrammarError
from compiler_service.regex import classes, ecma
from compiler_service.regex.classes import Dialect

_END = dfa.one_of(frozenset({""}))
_END_OR_LAST_BREAK = dfa.one_of(frozenset({"", "\n"}))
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


@lru_cache(maxsize=512)
def regex_dfa(source: str) -> Dfa:
    """The texts that `re.fullmatch(source, text)` accepts."""
    tree, lowering = _parse(source, stands_alone=True), _Lowering(Dialect.PYTHON)
    return any_match(lowering.nfa, lowering.sequence(tree, 0, tree.state.flags))


@lru_cache(maxsize=512)
def pattern_dfa(source: str, loose: bool) -> Dfa:
    """The texts in which a JSON Schema `pattern` certainly finds a match or, if `loose`, those in which it may."""
    translated = ecma.to_python(source)
    tree = _parse(translated, with_position=translated == source)
    lowering = _Lowering(Dialect.EITHER if loose else Dialect.BOTH)
    return any_match(lowering.nfa, lowering.then_anything(lowering.after_anything(tree, tree.state.flags)))


@lru_cache(maxsize=512)
def terminal_dfas(source: str) -> list[tuple[Dfa, Dfa]]:
    """What a lexer that calls `re.match` reads: pairs of a language, and all that may follow it."""
    tree, lowering = _parse(source, with_position=False), _Lowering(Dialect.PYTHON, is_ordered=True)
    if not tree.getwidth()[0]:
        raise GrammarError("a terminal must not match the empty text")
    return first_match(lowering.nfa, lowering.sequence(tree, 0, tree.state.flags))


def _parse(source: str, *, with_position: bool = True, stands_alone: bool = False) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _parser.parse(source)
    except re.error as error:
        if stands_alone and error.pos is not None:
            raise GrammarError(f"the regex is broken: {error.msg}", (error.lineno, error.colno)) from None
        raise GrammarError(f"the regex is broken: {error if with_position else error.msg}") from None
    except (OverflowError, ValueError) as error:
        raise GrammarError(f"the regex is broken: {error}") from None


_parse_once = cache(_parse)


def _refuse(what: str) -> NoReturn:
    raise GrammarError(f"the regex has {what}, which cannot be enforced")


class _Lowering:
    """Each method adds a piece that begins at `start`, adds no way back to it, and returns the state where it ends."""

    def __init__(self, dialect: Dialect, *, is_ordered: bool = False, looking: int = 0) -> None:
        self.nfa = Nfa()
        self._dialect = dialect
        self._is_ordered = is_ordered
        self._looking = looking  # 1 inside a lookahead, -1 inside a lookbehind.
        self._known: dict[object, Any] = {}

    def sequence(self, nodes: Any, start: int, flags: int) -> int:
        for op, value in nodes:
            start = self._node(str(op), value, start, flags)
        return start

    def after_anything(self, nodes: Any, flags: int) -> int:
        self.nfa.read(0, charset.EVERYTHING, 0)
        return self.sequence(nodes, self._fork(0), flags)

    def then_anything(self, start: int) -> int:
        end = self.nfa.sink()
        self.nfa.skip(start, end)
        return end

    def _fork(self, start: int) -> int:
        entry = self.nfa.state()
        self.nfa.skip(start, entry)
        return entry

    def _node(self, op: str, value: Any, start: int, flags: int) -> int:
        if op == "SUBPATTERN":
            _, added, removed, body = value
            return self.sequence(body, start, ((flags & ~re.ASCII if added & re.UNICODE else flags) | added) & ~removed)
        if op == "AT" and str(value) == "AT_NON_BOUNDARY" and self._dialect is Dialect.EITHER:
            return self.sequence(_parse_once(_ECMA_NON_BOUNDARY), start, flags)
        if op == "AT" and (same := (_BOUNDARIES | (_LINE_ANCHORS if flags & re.MULTILINE else {})).get(str(value))):
            return self.sequence(_parse_once(same), start, flags)
        end = self.nfa.state()
        match op:
            case "LITERAL" | "NOT_LITERAL" | "IN" | "ANY":
                self.nfa.read(start, self._characters(op, value, flags), end)
            case "BRANCH":
                for branch in value[1]:
                    self.nfa.skip(self.sequence(branch, self._fork(start), flags), end)
            case "MAX_REPEAT" | "MIN_REPEAT":
                self._repeat(value, start, end, flags, lazy=op == "MIN_REPEAT")
            case "AT":
                self.nfa.skip(start, end, self._anchor(str(value)))
            case "ASSERT" | "ASSERT_NOT":
                if (key := (op, id(value), flags)) not in self._known:
                    self._known[key] = self._lookaround(value[0], value[1], flags, negated=op == "ASSERT_NOT")
                self.nfa.skip(start, end, self._known[key])
            case "FAILURE":
                pass
            case _:
                _refuse(_UNENFORCED.get(op, op))
        return end

    def _repeat(self, repetition: tuple[int, int, Any], start: int, end: int, flags: int, *, lazy: bool) -> None:
        least, most, body = repetition
        if self._is_ordered and most > 1 and not body.getwidth()[0] and re.search("BRANCH|MIN_REPEAT", repr(body)):
            _refuse("a repeated choice that can be empty")  # Python leaves such a loop at a point of its own.

        def again_or_leave(source: int, entry: int) -> None:
            for target in (end, entry) if lazy else (entry, end):
                self.nfa.skip(source, target)

        unbounded = most == _parser.MAXREPEAT
        for done in range(max(least, 1) if unbounded else most):
            entry = self.nfa.state()
            if done < least:
                self.nfa.skip(start, entry)
            else:
                again_or_leave(start, entry)
            start = self.sequence(body, entry, flags)
        if unbounded:
            again_or_leave(start, entry)
        else:
            self.nfa.skip(start, end)

    def _anchor(self, name: str) -> Guard:
        if name.startswith("AT_BEGINNING"):
            if self._is_ordered:
                _refuse("an anchor at the start of the text")
            return AtStart()
        if self._looking < 0:
            _refuse("an end anchor inside a lookbehind")
        end = _END_OR_LAST_BREAK if name == "AT_END" and self._dialect is not Dialect.BOTH else _END
        return Ahead(end, end)

    def _lookaround(self, direction: int, body: Any, flags: int, *, negated: bool) -> Guard:
        if self._looking and min(self._looking, direction) < 0:
            _refuse("a lookbehind or word boundary nested with another lookaround")

        def language(*, at_start: bool) -> Dfa:
            inner = _Lowering(self._dialect.negated() if negated else self._dialect, looking=direction)
            end = (
                inner.after_anything(body, flags)
                if direction < 0
                else inner.then_anything(inner.sequence(body, 0, flags))
            )
            matches = any_match(inner.nfa, end, at_start=at_start)
            return dfa.difference(dfa.ANY_TEXT, matches) if negated else matches

        has_start_anchor = "AT_BEGINNING" in repr(body)
        if has_start_anchor and self._is_ordered:
            _refuse("an anchor at the start of the text")
        first = language(at_start=True)
        if direction > 0:
            return Ahead(first, language(at_start=False) if has_start_anchor else first)
        least, most = body.getwidth()
        if least != most and self._dialect is Dialect.PYTHON:
            raise GrammarError("the regex is broken: a lookbehind must have a fixed width")
        return Behind(first, most if self._is_ordered else 0)

    def _characters(self, op: str, value: Any, flags: int) -> Any:
        parts = tuple(value) if op == "IN" else (("LITERAL", value),)
        key = op, parts, flags
        if key not in self._known:
            self._known[key] = (
                classes.dot(flags, self._dialect)
                if op == "ANY"
                else classes.members(parts, flags, self._dialect, negated=op == "NOT_LITERAL")
            )
        return self._known[key]
