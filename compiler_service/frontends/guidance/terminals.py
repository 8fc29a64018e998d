"""Separates a grammar into the terminals that the lexer reads and the rules that the parser does.

In the rules that are left, each terminal is a `token` node, whose text is its number.
"""

import json
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise

from compiler_service import limits
from compiler_service.automata import bands, charset, dfa
from compiler_service.automata.bands import Band
from compiler_service.automata.dfa import NO_TEXT, Dfa
from compiler_service.errors import GrammarError, Location, located
from compiler_service.frontends.cfg.tree import Node
from compiler_service.frontends.guidance.reader import Definition, ParsedGrammar, is_terminal
from compiler_service.frontends.guidance.rust_regex import read_rust_regex
from compiler_service.frontends.regex import repeats
from compiler_service.frontends.regex.counted import cut
from compiler_service.frontends.regex.lower import full_matches
from compiler_service.frontends.regex.pieces import Union, matches
from compiler_service.frontends.regex.tree import Branch, Chars, EmbeddedDfa, Nodes, Repeat, is_fixed, width
from guiderail_shared.grammar.bounds import UNBOUNDED

_NOT_TEXT = {"token": "a special token", "json": "%json"}


@dataclass(frozen=True, eq=False)
class TextTerminal:
    """A terminal that the lexer reads, without its empty match."""

    name: str
    place: Location
    band: Band
    is_lazy: bool = False
    is_ignored: bool = False
    nodes: Nodes | None = None  # Its regex, if that has more to count than one band can. The band then counts nothing.
    literal: str = ""
    stop: str = ""  # Its last characters, if a string that follows may read them again.

    @property
    def is_counted(self) -> bool:
        return self.nodes is not None or self.band.least > 0 or self.band.most < UNBOUNDED


Terminal = TextTerminal | Node  # A node is a special token or a `%json`, which is read apart from the lexer.


class Terminals:
    """A grammar's terminals, numbered in `all`, and its `rules` over them. `all[ignored]` is what `%ignore` skips."""

    def __init__(self, grammar: ParsedGrammar) -> None:
        self.all: list[Terminal] = []
        self.rules: dict[str, Node] = {}
        self._definitions = grammar.definitions
        self._known: dict[object, Node] = {}
        self._regexes: dict[str, tuple[Nodes, int]] = {}
        self._unfinished: list[str] = []
        self._size = 0
        self.ignored = self._ignore(grammar.ignored) if grammar.ignored else None
        self._find_rules()

    def text(self, number: int) -> TextTerminal:
        terminal = self.all[number]
        assert isinstance(terminal, TextTerminal)
        return terminal

    def _find_rules(self) -> None:
        """Fill `rules`. Callees come first, so that a small one can be written out where it is used."""
        for name in _callees_first(self._definitions, "start"):
            definition = self._definitions[name]
            with located(definition.place):
                is_text = definition.is_lazy or definition.suffix or is_terminal(name)
                body = self._named(name, definition) if is_text else self._rule(definition.body)
            self.rules[name] = replace(body, place=definition.place)

    def _rule(self, node: Node) -> Node:
        match node.kind:
            case "name":
                self._definition(node)
                body = self.rules.get(node.text)
                return body if body and (is_terminal(node.text) or _is_small(body)) else node
            case "and":
                raise GrammarError("'&' joins terminals, not rules; write this rule's name in capitals", node.place)
            case "sequence":
                parts = [self._rule(part) for part in node.parts]
                flat = [inner for part in parts for inner in (part.parts if part.kind == "sequence" else (part,))]
                return replace(node, parts=self._with_stops_shared(flat))
            case "choice" | "repeat":
                return replace(node, parts=tuple(map(self._rule, node.parts)))
        key = node if node.kind == "not" else (node.kind, node.text)
        if key not in self._known:
            name = {"string": json.dumps(node.text), "regex": "the regex"}.get(node.kind, "the terminal")
            with located(node.place):
                is_text = node.kind not in _NOT_TEXT
                self._known[key] = (
                    self._named(name, Definition(node, node.place or (1, 1))) if is_text else self._add(node)
                )
        return self._known[key]

    def _with_stops_shared(self, parts: list[Node]) -> tuple[Node, ...]:
        """Let a string that starts with the stop before it read that same text, and not a second one."""
        for at, (left, right) in enumerate(pairwise(map(self._text_of, tuple(parts)))):
            if left and right and left.stop and right.literal.startswith(left.stop):
                rest = Node("string", right.literal.removeprefix(left.stop), place=right.place)
                parts[at : at + 2] = self._add(replace(left, stop="")), self._rule(rest)
        return tuple(parts)

    def _text_of(self, node: Node) -> TextTerminal | None:
        terminal = self.all[int(node.text)] if node.kind == "token" else None
        return terminal if isinstance(terminal, TextTerminal) else None

    def _named(self, name: str, definition: Definition) -> Node:
        """Add the terminals that a definition is a choice of, and return the node that reads them."""
        self._size = 0
        body, suffix, is_lazy, stop = definition.body, definition.suffix, definition.is_lazy, ""
        if suffix and (suffix.kind != "string" or suffix.text):
            body, is_lazy = Node("sequence", parts=(body, suffix)), True
            stop = self._literal(suffix) if definition.is_stop else ""
        like = TextTerminal(name, definition.place, Band(NO_TEXT), is_lazy, literal=self._literal(body), stop=stop)
        found = self._bands(body) if is_lazy else self._combined(body)
        if found is None and (found := _counted(nodes := self._regex(body))) is None:
            shape = full_matches(repeats.with_large_repeats(nodes, repeats.without_bounds))
            texts, is_optional = [replace(like, band=Band(shape), nodes=nodes)], matches(cut(nodes), "")
        else:
            texts = [replace(like, band=_exact_from_below(band) if is_lazy else band) for band in found]
            is_optional = any(band.matches("") for band in found)
        options = [self._add(text) for text in texts if text.band.texts.moves[0]] + [Node("sequence")] * is_optional
        return options[0] if len(options) == 1 else Node("choice", parts=tuple(options))

    def _ignore(self, options: list[Node]) -> int:
        place = options[0].place or (1, 1)
        with located(place):
            found = self._bands(Node("choice", parts=tuple(options)) if options[1:] else options[0])
            band = found[0] if len(found) == 1 else Band(_written_out(found))
        return int(self._add(TextTerminal("%ignore", place, band, is_ignored=True)).text)

    def _add(self, terminal: Terminal) -> Node:
        self.all.append(terminal)
        return Node("token", str(len(self.all) - 1))

    def _literal(self, node: Node) -> str:
        return node.text if (node := self._resolved(node)).kind == "string" else ""

    def _resolved(self, node: Node) -> Node:
        """Follow a terminal's name to what it stands for."""
        for _ in range(limits.GRAMMAR_DEPTH.most):
            if node.kind != "name" or not is_terminal(node.text):
                break
            node = self._definition(node).body
        return node

    def _bands(self, node: Node) -> list[Band]:
        """Return a terminal's texts as a union of bands. What bands cannot count is written out."""
        if (found := self._combined(node)) is not None:
            return found
        nodes = self._regex(node)
        return _counted(nodes) or [Band(full_matches(nodes))]

    def _combined(self, node: Node) -> list[Band] | None:
        """Return the bands of an `&` or a `~` that is alone, an alternative, or between texts of a fixed length.

        For any other node, return None.
        """
        limits.spend(10)
        node = self._resolved(node)
        if node.kind == "and":
            return reduce(bands.intersection, map(self._bands, node.parts))
        if node.kind == "not":
            return bands.complement(self._bands(node.parts[0]))
        at = next((at for at, part in enumerate(node.parts) if self._resolved(part).kind in ("and", "not")), None)
        if at is None or node.kind == "repeat":
            return None
        if node.kind == "choice":
            return [band for part in node.parts for band in self._bands(part)]
        before, after = (self._regex(replace(node, parts=parts)) for parts in (node.parts[:at], node.parts[at + 1 :]))
        if not is_fixed(before + after):
            return None
        more = width(before + after)[0]
        return [
            Band(
                full_matches((*before, EmbeddedDfa(one.texts), *after)),
                one.least + more,
                min(one.most + more, UNBOUNDED),
            )
            for one in self._bands(node.parts[at])
        ]

    def _regex(self, node: Node) -> Nodes:
        self._size += 1 + len(node.text)
        limits.NFA_STATES.check(self._size)
        with located(node.place):
            match node.kind:
                case "string":
                    return tuple(Chars(charset.of(char)) for char in node.text)
                case "regex":
                    return read_rust_regex(node.text)
                case "name":
                    return self._regex_named(node)
                case "sequence":
                    return tuple(inner for part in node.parts for inner in self._regex(part))
                case "choice":
                    return (Branch(tuple(map(self._regex, node.parts))),)
                case "repeat":
                    return (Repeat(self._regex(node.parts[0]), *node.times),)
                case "and" | "not":
                    return (EmbeddedDfa(_written_out(self._bands(node))),)
            raise GrammarError(f"{_NOT_TEXT[node.kind]} cannot be part of a terminal; use it in a rule")

    def _regex_named(self, node: Node) -> Nodes:
        name, definition, before = node.text, self._definition(node), self._size
        if not is_terminal(name):
            raise GrammarError(f"the rule '{name}' cannot be part of a terminal, nor of a rule that is lazy")
        if name in self._unfinished:
            raise GrammarError(f"the terminal {name} holds itself; only a rule can")
        if name not in self._regexes:
            self._unfinished.append(name)
            self._regexes[name] = self._regex(definition.body), self._size - before
            self._unfinished.pop()
        nodes, size = self._regexes[name]
        self._size = before + size
        limits.NFA_STATES.check(self._size)
        return nodes

    def _definition(self, node: Node) -> Definition:
        if node.text not in self._definitions:
            kind = "terminal" if is_terminal(node.text) else "rule"
            raise GrammarError(f"the {kind} '{node.text}' is not defined", node.place)
        return self._definitions[node.text]


def _callees_first(definitions: dict[str, Definition], first: str) -> list[str]:
    """List the rules and terminals that `first` uses, and itself. Only recursion puts a caller before its callee."""
    order: list[str] = []
    seen: set[str] = set()
    pending: list[Node | str] = [Node("name", first)]
    while pending:
        if isinstance(node := pending.pop(), str):
            order.append(node)
        elif node.kind == "name" and node.text in definitions and node.text not in seen:
            seen.add(node.text)
            pending += [node.text] if is_terminal(node.text) else [node.text, definitions[node.text].body]
        else:
            pending += reversed(node.parts)
    return order


def _is_small(body: Node) -> bool:
    """Tell whether a rule's body has few nodes, and calls no rule."""
    nodes = [body]
    for node in nodes:
        nodes += node.parts
        if node.kind == "name" or len(nodes) > limits.INLINED_SYMBOLS:
            return False
    return True


def _counted(nodes: Nodes) -> list[Band] | None:
    """Return a regex's texts as bands, or None if bands cannot count all of its large repeats."""
    piece = cut(nodes)
    parts = piece.parts if isinstance(piece, Union) else (piece,)
    found = [part for part in parts if isinstance(part, Band)]
    return found if len(found) == len(parts) else None


def _written_out(found: list[Band]) -> Dfa:
    lengths = (dfa.of_length(band.least, band.most if band.most < UNBOUNDED else None) for band in found)
    return reduce(dfa.union, map(dfa.intersection, (band.texts for band in found), lengths), NO_TEXT)


def _exact_from_below(band: Band) -> Band:
    """Build a band's least length into its automaton, since a lazy terminal ends where that first accepts."""
    if band.least <= band.texts.shortest:
        return band
    return replace(band, texts=dfa.intersection(band.texts, dfa.of_length(band.least, None)))
