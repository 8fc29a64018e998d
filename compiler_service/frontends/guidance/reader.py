"""Reads the dialect's notation into trees, and refuses by name what it has that is not enforced here.

Besides those of `cfg.tree`, a node is of the kind `string` or `json`, with a `text`, or `and` or `not`, with `parts`.
"""

import json
import re
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

from compiler_service import limits
from compiler_service.errors import GrammarError, Location, located
from compiler_service.frontends.cfg.tree import REPEATS, Node, group, repeat, token_name
from compiler_service.frontends.guidance.common import COMMON
from guiderail_shared.grammar.bounds import UNBOUNDED

_BLANK = re.compile(r"(?:[ \t\r]|(?:#|//)[^\n]*)*+")
_BLANK_LINES = re.compile(r"(?:\s|(?:#|//)[^\n]*)*+")
_NAME = r"[A-Za-z_](?:[A-Za-z0-9_]|-(?!>))*"
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_REGEX = r"/((?:[^/\\]|\\[\s\S])++)/"
_COUNT = r"[0-9]{1,8}(?![0-9])"
_FLAGS = {"no_forcing", "allow_initial_skip", "ignore_once", "allow_invalid_utf8"}
_UNSUPPORTED = {
    "::=": "'::=' is GBNF, not Lark",
    "::|%if": "parametric rules are not supported",
    r"\.\s*[+-]?[0-9]": "priorities are not part of this dialect",
    r"\{\s*[^\s\d,]": "templates are not part of this dialect",
    "@": "references to other grammars are not supported; write the rules or the %json in this one",
    "%lark": "nested grammars, %lark, are not supported",
    "%regex": "%regex, for substrings, is not supported",
    "%int_ranges": "%int_ranges is not supported",
    "%declare|%override|%extend": "%declare, %override and %extend are not part of this dialect",
    "'": "a string is written in double quotes",
    f'(?!{_STRING})"': "the string is not closed on its line",
    f"(?!{_REGEX})/": "the regex is not closed",
}
_UNENFORCED_ATTRIBUTES = {
    "max_tokens": "bound the length in characters, as in /.{0,200}/",
    "temperature": "set it in the request",
}


@dataclass(frozen=True)
class Definition:
    """A rule or a terminal as it was written, with its attributes."""

    body: Node
    place: Location
    is_lazy: bool = False
    suffix: Node | None = None
    is_stop: bool = False  # Whether what follows may read the suffix again.


@dataclass
class ParsedGrammar:
    definitions: dict[str, Definition] = field(default_factory=dict)
    ignored: list[Node] = field(default_factory=list)
    flags: set[str] = field(default_factory=set)  # The options of `%llguidance` that are on.


def read(source: str) -> ParsedGrammar:
    return _Reader(source).grammar()


def is_terminal(name: str) -> bool:
    """Tell whether a name is a terminal's: after any underscores, it starts with a capital."""
    return name.lstrip("_")[:1].isupper()


class _Reader:
    """A recursive-descent parser for one grammar."""

    def __init__(self, source: str) -> None:
        self._source, self._at = source, 0
        self._lines = [0, *(found.end() for found in re.finditer("\n", source))]
        self._brackets = 0
        self._grammar = ParsedGrammar()

    def grammar(self) -> ParsedGrammar:
        while self._skip(_BLANK_LINES) < len(self._source):
            with located(self._place()):
                self._statement()
            self._expect(r"\n|\Z", "the end of the line")
        if "start" not in self._grammar.definitions:
            raise GrammarError("the grammar has no rule named 'start'")
        return self._grammar

    def _statement(self) -> None:
        place = self._place()
        if self._take(r"%ignore\b"):
            self._grammar.ignored.append(replace(self._choice(), place=place))
        elif self._take(r"%import\b"):
            self._import(place)
        elif self._take(r"%llguidance\b"):
            self._options(self._json()[0])
        else:
            name = self._expect(rf"!?\??({_NAME})", "a rule, a terminal or a directive")[1]
            attributes = self._attributes() if not is_terminal(name) and self._take(r"\[") else {}
            self._expect(":(?!:)", "':'")
            self._define(name, Definition(self._choice(), place, **attributes))

    def _define(self, name: str, definition: Definition) -> None:
        if self._grammar.definitions.setdefault(name, definition) is not definition:
            raise GrammarError(f"'{name}' is defined twice")

    def _import(self, place: Location) -> None:
        self._expect(r"common\b", "'common', the only grammar that can be imported")
        if self._take(r"\."):
            name = self._expect(_NAME, "a name")[0]
            names = {self._expect(_NAME, "a name")[0] if self._take("->") else name: name}
        else:
            listed = self._expect(rf"\(\s*{_NAME}(?:\s*,\s*{_NAME})*\s*\)", "'.' or names in brackets")[0]
            names = {name: name for name in re.findall(_NAME, listed)}
        for alias, name in names.items():
            if name not in COMMON:
                raise GrammarError(f"'common' has no terminal {name}")
            self._define(alias, Definition(Node("regex", COMMON[name], place=place), place))

    def _options(self, options: Any) -> None:
        if not isinstance(options, dict):
            raise GrammarError("%llguidance takes a JSON object")
        for name, value in options.items():
            if name not in _FLAGS or not isinstance(value, bool):
                raise GrammarError(f"the options of %llguidance are true or false, and are {', '.join(sorted(_FLAGS))}")
            if value and name == "allow_invalid_utf8":
                raise GrammarError("allow_invalid_utf8 is not supported: a reply is text")
        self._grammar.flags |= {name for name, value in options.items() if value}

    def _attributes(self) -> dict[str, Any]:
        """Read a rule's attributes, as fields of `Definition`.

        A capture only names a part of the text, so it is passed over.
        """
        found: dict[str, Any] = {}
        while not self._take(r"\]"):
            place, name = self._place(), self._expect(_NAME, "an attribute or ']'")[0]
            if name == "lazy":
                found["is_lazy"] = True
            elif name in ("stop", "suffix"):
                if "suffix" in found:
                    raise GrammarError("a rule takes one stop or one suffix", place)
                self._expect("=", "'='")
                found |= {"suffix": self._atom(), "is_stop": name == "stop"}
            elif name in ("capture", "stop_capture"):
                self._take(rf"=\s*{_STRING}")
            elif hint := _UNENFORCED_ATTRIBUTES.get(name):
                raise GrammarError(f"the attribute {name} is not supported; {hint}", place)
            else:
                raise GrammarError(f"the attribute {name} is not one of lazy, stop, suffix and capture", place)
            self._expect(r",|(?=\])", "',' or ']'")
        return found

    def _choice(self) -> Node:
        place, options = self._place(), [self._alternative()]
        while self._source.startswith("|", _end(_BLANK_LINES, self._source, self._at)):
            self._at = self._skip(_BLANK_LINES) + 1
            options.append(self._alternative())
        return group("choice", tuple(options), place)

    def _alternative(self) -> Node:
        place, parts = self._place(), [self._sequence()]
        while self._take("&"):
            parts.append(self._sequence())
        self._take(rf"->\s*{_NAME}")
        return group("and", tuple(parts), place)

    def _sequence(self) -> Node:
        place, parts = self._place(), []
        while not self._take(r"(?=[\n|&)\]]|->|\Z)"):
            parts.append(self._repeated(self._atom()))
        return group("sequence", tuple(parts), place)

    def _repeated(self, atom: Node) -> Node:
        place = self._place()
        if found := self._take(r"[*+?]"):
            least, most = REPEATS[found[0]]
        elif found := self._take(rf"~\s*({_COUNT})(?:\s*\.\.\s*({_COUNT}))?|\{{\s*({_COUNT})\s*\}}"):
            least, most = int(found[1] or found[3]), int(found[2] or found[1] or found[3])
        elif found := self._take(rf"\{{\s*({_COUNT})?\s*,\s*({_COUNT})?\s*\}}"):
            least, most = int(found[1] or 0), int(found[2] or UNBOUNDED)
        else:
            return atom
        if least > most:
            raise GrammarError(f"the repetition {found[0]} is backwards", place)
        return repeat(atom, least, most)

    def _atom(self) -> Node:
        place = self._place()
        if self._take(r"~(?!\s*~)"):
            return Node("not", parts=(inner := self._atom(),), place=place, depth=inner.depth + 1)
        if found := self._take(r"[(\[]"):
            return self._bracketed(found[0])
        if found := self._take(rf"({_STRING})[ \t]*\.\.[ \t]*({_STRING})"):
            low, high = _unquoted(found[1], place), _unquoted(found[2], place)
            if not (len(low) == len(high) == 1 and low <= high):
                raise GrammarError("a range goes from one character up to another", place)
            return Node("regex", f"[{_escaped(low)}-{_escaped(high)}]", place=place)
        if found := self._take(f"({_STRING})(i?)"):
            text = _unquoted(found[1], place)
            return (
                Node("regex", f"(?i){_escaped(text)}", place=place) if found[2] else Node("string", text, place=place)
            )
        if found := self._take(f"{_REGEX}([imslux]*)"):
            if "l" in found[2]:
                raise GrammarError("the flag l is not part of this dialect", place)
            return Node("regex", f"(?{found[2]})" * bool(found[2]) + found[1], place=place)
        if found := self._take(r"<[^<>\s]+>"):
            with located(place):
                return Node("token", token_name(found[0]), place=place)
        if self._take(r"%json\b"):
            return Node("json", self._json()[1], place=place)
        return Node("name", self._expect(_NAME, "a string, a regex, a name or a group")[0], place=place)

    def _bracketed(self, opening: str) -> Node:
        self._brackets += 1
        limits.GRAMMAR_DEPTH.check(self._brackets)
        inner, closing = self._choice(), ")" if opening == "(" else "]"
        self._expect(re.escape(closing), f"'{closing}'")
        self._brackets -= 1
        return inner if opening == "(" else repeat(inner, 0, 1)

    def _json(self) -> tuple[Any, str]:
        start = self._skip(_BLANK_LINES)
        try:
            value, self._at = json.JSONDecoder().raw_decode(self._source, start)
        except json.JSONDecodeError as error:
            raise GrammarError(f"this is not valid JSON: {error.msg}", (error.lineno, error.colno)) from None
        except ValueError as error:
            raise GrammarError(f"this is not valid JSON: {error}") from None
        return value, self._source[start : self._at]

    def _skip(self, blank: re.Pattern[str] | None = None) -> int:
        """Move past blanks and comments. A line goes on for as long as a bracket is open."""
        self._at = _end(blank or (_BLANK_LINES if self._brackets else _BLANK), self._source, self._at)
        return self._at

    def _place(self) -> Location:
        line = bisect_right(self._lines, self._skip())
        return line, self._at - self._lines[line - 1] + 1

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self._source, self._skip()):
            self._at = found.end()
        return found

    def _expect(self, pattern: str, what: str) -> re.Match[str]:
        return self._take(pattern) or self._fail(what)

    def _fail(self, expected: str) -> NoReturn:
        place = self._place()
        for pattern, reason in _UNSUPPORTED.items():
            if self._take(pattern):
                raise GrammarError(reason, place)
        found = self._take(r"(?s)%?\w{1,40}|.")
        raise GrammarError(f"unexpected {repr(found[0]) if found else 'end'}; expected {expected}", place)


def _end(blank: re.Pattern[str], source: str, start: int) -> int:
    return found.end() if (found := blank.match(source, start)) else start


def _unquoted(literal: str, place: Location) -> str:
    """Decode a string literal, which is written as in JSON, or with `\\x41`."""
    as_json = re.sub(r"\\(?:x(?=[0-9A-Fa-f]{2})|(.))", lambda escape: escape[0] if escape[1] else r"\u00", literal)
    try:
        return str(json.loads(as_json, strict=False))
    except ValueError:
        raise GrammarError("the string has an escape that JSON lacks; write a backslash as \\\\", place) from None


def _escaped(text: str) -> str:
    return "".join(char if char.isalnum() else rf"\x{{{ord(char):x}}}" for char in text)
