"""Joins finished snapshots in a frame. Their automata, and so the masks that are cached for them, are reused."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from compiler_service import limits
from compiler_service.automata import dfa
from compiler_service.automata.spelling import as_utf8
from compiler_service.compile.raw_input import with_lexemes, without_closer
from compiler_service.errors import GrammarError
from compiler_service.frontends.regex.lower import regex_dfa
from compiler_service.rules.builder import Builder
from compiler_service.rules.counting import length_bounds
from compiler_service.rules.mutable_rule import START
from guiderail_shared.grammar.automaton import Arc, Automaton
from guiderail_shared.grammar.frame import Frame, Reads
from guiderail_shared.grammar.rules import Lexeme, Special, Symbol
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.parser.earley import Parser
from guiderail_shared.parser.reading import read_text

_ESCAPES = {byte: json.dumps(chr(byte))[1:-1].encode() for byte in (*range(0x20), *b'"\\')}
_PLAIN = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xFF))


def join_frame(frame: Frame, parts: Mapping[str, Snapshot]) -> Snapshot:
    """Build the grammar of a frame, whose `parts` are given by snapshot key.

    Raises `GrammarError` if a part can start with a text from which the frame must keep it apart.
    """
    for key, text in frame.apart:
        parser = Parser(parts[key].rules)
        threads, row = read_text(parser, parser.start().threads, text.encode())
        if threads or row.complete or any(name == text for name, _ in parser.start().specials):
            raise GrammarError(f"the constraint allows a reply that starts with {text}, which would be a tool call")
    builder = Builder()
    rule = builder.rule()
    nodes = defaultdict(rule.node, {0: START})

    @cache
    def symbol(reads: Reads, value: str) -> Symbol:
        match reads:
            case Reads.TEXT:
                return builder.literal(value.encode()) if value else None
            case Reads.TOKEN:
                return Special(value)
            case Reads.PART | Reads.QUOTED:
                return builder.include(parts[value] if reads is Reads.PART else _quoted(_as_text(parts[value])))
            case Reads.RAW:
                tool, key, closer = json.loads(value)
                if narrowed := without_closer(_as_text(parts[key]), closer.encode()):
                    return builder.include(narrowed)
                raise GrammarError(
                    f"the tool '{tool}': this model ends an input with {closer}, which the grammar can spell. "
                    "Put free text in one terminal, with something else between that and the next"
                )
        with limits.budget(limits.AUTOMATA_WORK):
            return builder.lexeme(as_utf8(_free_text(reads, value)))

    for source, reads, value, target in frame.steps:
        rule.edge(nodes[source], symbol(reads, value), nodes[target])
    rule.finals = {nodes[final] for final in frame.finals}
    return builder.build()


def _free_text(reads: Reads, value: str) -> dfa.Dfa:
    """Return the automaton of a step that reads free text: by a regex, up to a delimiter, or without one."""
    if reads is Reads.MATCH:
        return regex_dfa(value)
    if reads is Reads.UNMATCHED:
        return dfa.difference(dfa.ANY_TEXT, regex_dfa(f"(?s)(?:{value}).*"))
    delimiters = json.loads(value) if reads in (Reads.WITHOUT_ANY, Reads.UNTIL_FIRST) else [value] * bool(value)
    if reads in (Reads.UNTIL, Reads.UNTIL_FIRST):
        until_any = dfa.shortest_matches(_with_delimiter(".*", delimiters, ""))
        return dfa.intersection(until_any, _with_delimiter(".*", delimiters[:1], ""))
    return dfa.difference(dfa.ANY_TEXT, _with_delimiter("" if reads is Reads.UNLIKE else ".*", delimiters, ".*"))


def _with_delimiter(before: str, delimiters: list[str], after: str) -> dfa.Dfa:
    """Return the automaton of the texts that hold one of the delimiters between these two regexes."""
    return regex_dfa(f"(?s){before}(?:{'|'.join(map(re.escape, delimiters))}){after}") if delimiters else dfa.NO_TEXT


def _as_text(snapshot: Snapshot) -> Snapshot:
    """Return the grammar of a custom tool's input, or refuse one that is more than text."""
    if snapshot.special_names:
        raise GrammarError("the input of a custom tool is text, so its grammar cannot name a token")
    return snapshot


def _quoted(snapshot: Snapshot) -> Snapshot:
    """Rewrite a grammar so that its texts are escaped as the inside of a JSON string."""
    if any(rule.is_set for rule in snapshot.rules):
        raise GrammarError("uniqueItems over objects or arrays cannot be enforced in the input of a custom tool")
    return with_lexemes(snapshot, {one: _quoted_lexeme(one) for one in snapshot.symbols if isinstance(one, Lexeme)})


def _quoted_lexeme(lexeme: Lexeme) -> Lexeme:
    automaton, length = _escaped(lexeme.automaton), lexeme.length
    bounds = length and length_bounds(automaton, length.least, length.most)
    taken = lexeme.taken and frozenset(map(_escaped_text, lexeme.taken))
    return replace(lexeme, automaton=automaton, length=bounds, taken=taken)


def _escaped_text(text: bytes) -> bytes:
    return b"".join(_ESCAPES.get(byte, bytes([byte])) for byte in text)


def _escaped(automaton: Automaton) -> Automaton:
    """Rewrite an automaton so that it reads quotes, backslashes and control bytes as their JSON escapes."""
    arcs: list[list[Arc]] = [[] for _ in range(len(automaton))]

    @cache
    def state_for(endings: tuple[tuple[bytes, int], ...]) -> int:
        if not endings[0][0]:
            return endings[0][1]
        arcs.append(arcs_for(endings))
        return len(arcs) - 1

    def arcs_for(endings: tuple[tuple[bytes, int], ...]) -> list[Arc]:
        """Return the arcs into a trie of endings. Each ending is some bytes, and the state that they lead to."""
        return [
            (byte, byte, state_for(tuple((text[1:], to) for text, to in endings if text[0] == byte)))
            for byte in sorted({text[0] for text, _ in endings})
        ]

    for state in range(len(automaton)):
        own = list(automaton.arcs(state))
        clipped = ((max(low, first), min(high, last), to) for low, high, to in own for first, last in _PLAIN)
        escapes = tuple((text, to) for low, high, to in own for byte, text in _ESCAPES.items() if low <= byte <= high)
        arcs[state] = sorted([arc for arc in clipped if arc[0] <= arc[1]] + arcs_for(escapes))
    return Automaton.from_arcs(arcs, [*automaton.flags, *[0] * (len(arcs) - len(automaton))])
