"""Reads a regex in the syntax of Rust's `regex` crate, for the texts that it matches whole."""

import re
from functools import cache, lru_cache
from typing import NoReturn

from compiler_service import limits
from compiler_service.automata import charset
from compiler_service.automata.charset import CharSet
from compiler_service.errors import GrammarError
from compiler_service.frontends.cfg.tree import REPEATS
from compiler_service.frontends.regex import classes
from compiler_service.frontends.regex.reader import read_regex, refuse
from compiler_service.frontends.regex.translation import POSIX_MEMBERS
from compiler_service.frontends.regex.tree import Branch, Chars, End, Nodes, Repeat, Start, has_assertion
from guiderail_shared.grammar.bounds import UNBOUNDED

_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v", strict=True))
_PERL_CLASSES = {  # As a POSIX class, and as Unicode properties.
    "d": ("digit", ("Nd",)),
    "s": ("space", ("White_Space",)),
    "w": ("word", ("Alphabetic", "M", "Nd", "Pc", "Join_Control")),
}
_UNENFORCED = {r"\(\?<?[=!]": "a lookaround", r"\\[bB<>]": "a word boundary", r"\\[0-9]": "a backreference"}
_TURKISH = charset.of("\u0130\u0131")  # Python folds these with `i`, and Unicode's simple folding does not.


@lru_cache(maxsize=512)
def read_rust_regex(source: str) -> Nodes:
    nodes = _unanchored(_Reader(source).whole(), at_start=True, at_end=True)
    if has_assertion(nodes):
        refuse("an anchor that is not at its own start or end")
    return nodes


def _unanchored(nodes: Nodes, *, at_start: bool, at_end: bool) -> Nodes:
    """Remove the anchors that a match of the whole text always meets."""
    while at_start and nodes and isinstance(nodes[0], Start):
        nodes = nodes[1:]
    while at_end and nodes and isinstance(nodes[-1], End):
        nodes = nodes[:-1]
    kept = list(nodes)
    for at in {0, len(nodes) - 1} if nodes else ():
        if isinstance(node := nodes[at], Branch):
            ends = {"at_start": at_start and at == 0, "at_end": at_end and at == len(nodes) - 1}
            kept[at] = Branch(tuple(_unanchored(option, **ends) for option in node.options))
    return tuple(kept)


class _Reader:
    """A recursive-descent parser for one regex."""

    def __init__(self, source: str) -> None:
        self._source, self._at = source, 0
        self._flags = {"u"}
        self._depth = 0

    def whole(self) -> Nodes:
        nodes = self._choice()
        if self._at < len(self._source):
            _broken("a ')' closes no group")
        return nodes

    def _choice(self) -> Nodes:
        options = [self._sequence()]
        while self._take(r"\|"):
            options.append(self._sequence())
        return options[0] if len(options) == 1 else (Branch(tuple(options)),)

    def _sequence(self) -> Nodes:
        parts: list[Nodes] = []
        while not self._take(r"(?=[|)]|\Z)"):
            parts.append(self._repeated(self._atom()))
        return tuple(node for part in parts for node in part)

    def _repeated(self, body: Nodes) -> Nodes:
        """Apply the quantifiers that come next. Whether a repeat is lazy has no bearing on what matches whole."""
        while found := self._take(r"(?:([*+?])|\{\s*([0-9]{1,8})\s*(,?)\s*((?<![0-9])[0-9]{1,8})?\s*\})\??"):
            if found[1]:
                least, most = REPEATS[found[1]]
            else:
                least, most = int(found[2]), int(found[4] or UNBOUNDED) if found[3] else int(found[2])
            if least > most or (found[4] and not found[3]):
                _broken(f"{found[0]} is not a rising range")
            body = (Repeat(body, least, most),)
        return body

    def _atom(self) -> Nodes:
        limits.spend(1)
        if self._take(r"(?=[^(\[\\.^$*+?{])"):
            return (Chars(self._folded(charset.of(self._character()))),)
        for pattern, what in _UNENFORCED.items():
            if self._take(pattern):
                refuse(what)
        if found := self._take(r"\(\?([imsxuUR]*)(?:-([imsxuUR]+))?([:)])"):
            flags = (self._flags | set(found[1])) - set(found[2] or "")
            if found[3] == ":":
                return self._group(flags)
            self._flags = flags
            return ()
        if self._take(r"\((?:\?P?<[\w.\[\]]+>|(?!\?))"):
            return self._group(self._flags)
        if found := self._take(r"[\^$]|\\[Az]"):
            if "m" in self._flags and found[0] in "^$":
                refuse("a line anchor")
            return (Start() if found[0][-1] in "^A" else End(or_last_break=False),)
        if self._take(r"\."):
            breaks = "" if "s" in self._flags else "\r\n" if "R" in self._flags else "\n"
            return (Chars(charset.complement(charset.of(breaks))),)
        if found := self._take(r"\(\?.?"):
            _broken(f"{found[0]} starts no known kind of group")
        if found := self._take(r"[*+?{]"):
            _broken(f"'{found[0]}' starts no repeat, such as {{0,9}}; the character is written \\{found[0]}")
        members = self._named_class()
        return (Chars(self._folded(charset.of(self._character())) if members is None else members),)

    def _group(self, flags: set[str]) -> Nodes:
        outer, self._flags, self._depth = self._flags, flags, self._depth + 1
        limits.GRAMMAR_DEPTH.check(self._depth)
        nodes = self._choice()
        if not self._take(r"\)"):
            _broken("a group is not closed")
        self._flags, self._depth = outer, self._depth - 1
        return nodes

    def _named_class(self) -> CharSet | None:
        """Read a class in brackets or an escape for one, if that is next."""
        if found := self._take(r"\[(\^?)"):
            members, is_negated = self._bracketed(), bool(found[1])
        elif found := self._take(r"\\([dswDSW])"):
            members, is_negated = _perl_class(found[1].lower(), "u" in self._flags), found[1].isupper()
        elif found := self._take(r"\\([pP])(?:\{([\w =:!-]+)\}|(\w))"):
            name = found[2] or found[3]
            members = self._folded(classes.unicode_property(name.replace("!=", "=")))
            is_negated = (found[1] == "P") != ("!=" in name)
        else:
            return None
        limits.spend(len(members))
        return charset.complement(members) if is_negated else members

    def _bracketed(self) -> CharSet:
        members = self._union(is_first=True)
        while operator := self._take("&&|--|~~"):
            others = self._union()
            both = charset.intersection(members, others)
            either = members if operator[0] == "--" else charset.union(members + others)
            members = both if operator[0] == "&&" else charset.intersection(either, charset.complement(both))
        self._take(r"\]")
        return members

    def _union(self, *, is_first: bool = False) -> CharSet:
        leading = self._take(r"-+|\]") if is_first else None
        listed, named = list(charset.of(leading[0]) if leading else ()), list[tuple[int, int]]()
        while not self._take(r"(?=\]|&&|--|~~)"):
            if found := self._take(rf"\[:(\^?)({'|'.join(POSIX_MEMBERS)}):\]"):
                posix = self._folded(_posix_class(found[2]))
                named += charset.complement(posix) if found[1] else posix
            elif (members := self._named_class()) is not None:
                named += members
            else:
                low = self._character()
                high = self._character() if self._take(r"-(?![\]-])") else low
                if high < low:
                    _broken(f"the range {low}-{high} is backwards")
                listed.append((ord(low), ord(high)))
        return charset.union([*self._folded(charset.union(listed)), *named])

    def _character(self) -> str:
        hexadecimal = r"\\(?:[xuU]\{(H{1,8})\}|x(H{2})|u(H{4})|U(H{8}))".replace("H", "[0-9A-Fa-f]")
        if found := self._take(hexadecimal):
            point = int(found[found.lastindex or 0], 16)
            return chr(point) if point <= 0x10FFFF else _broken(f"{found[0]} is no character")
        found = self._take(r"(?s)\\?.") or _broken("a class is not closed")
        if found[0][1:].isalnum():
            return _CONTROLS.get(found[0][1]) or _broken(f"{found[0]} is not a valid escape here")
        return found[0][-1]

    def _folded(self, members: CharSet) -> CharSet:
        return _in_any_case(members, "u" in self._flags) if "i" in self._flags else members

    def _take(self, pattern: str) -> re.Match[str] | None:
        if "x" in self._flags and (blank := re.compile(r"(?:\s|#.*)++").match(self._source, self._at)):
            self._at = blank.end()
        if found := re.compile(pattern).match(self._source, self._at):
            self._at = found.end()
        return found


def _broken(reason: str) -> NoReturn:
    raise GrammarError(f"the regex is broken: {reason}")


@cache
def _perl_class(letter: str, is_unicode: bool) -> CharSet:
    posix, properties = _PERL_CLASSES[letter]
    if not is_unicode:
        return _posix_class(posix)
    return charset.union(span for name in properties for span in classes.unicode_property(name))


@cache
def _posix_class(name: str) -> CharSet:
    (node,) = read_regex(f"[{POSIX_MEMBERS[name]}]")
    assert isinstance(node, Chars)
    return node.members


@lru_cache(maxsize=512)
def _in_any_case(members: CharSet, is_unicode: bool) -> CharSet:
    others = charset.complement(_TURKISH)
    ranges = (("RANGE", span) for span in charset.intersection(members, others))
    folded = classes.members(ranges, re.IGNORECASE | (0 if is_unicode else re.ASCII), classes.Flavor.PYTHON)
    return charset.union(members + charset.intersection(folded, others))
