"""Reads GBNF, llama.cpp's notation, into a small tree."""

import re
from functools import cache
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedInput, v_args

from compiler_service.automata import charset
from compiler_service.errors import GrammarError, Location, located
from compiler_service.frontends.cfg.tree import REPEATS, Node, group, repeat, token_name
from compiler_service.frontends.regex.classes import as_class_text
from guiderail_shared.grammar.bounds import UNBOUNDED

_NOTATION = r"""
    start: definition*
    definition: HEAD "::=" choice
    choice: sequence ("|" sequence)*
    sequence: item*
    ?item: STRING -> text | CLASS -> characters | DOT -> characters | NAME -> name | TOKEN -> token
         | "(" choice ")" | item REPEAT -> repeat
    HEAD.2: /[\w-]+(?=\s*::=)/
    NAME: /[\w-]+/
    STRING: /"(?:[^"\\]|\\.)*"/s
    CLASS: /\[(?:[^\]\\]|\\.)*\]/s
    DOT: "."
    TOKEN: /!?<[^>\s]+>/
    REPEAT: /[*+?]|\{\s*[0-9]{1,8}\s*(?:,\s*[0-9]{0,8}\s*)?\}/
    %ignore /\s+|#[^\n]*/
"""
_CHARACTER = re.compile(r"\\x[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\U[0-9A-Fa-f]{8}|\\?.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def read(source: str) -> dict[str, Node]:
    """Parse a GBNF grammar, and return the tree of each rule by its name."""
    try:
        definitions: Any = _parser().parse(source)
    except UnexpectedInput as error:
        found = getattr(error, "token", None) or getattr(error, "char", None)
        raise GrammarError(f"unexpected {repr(str(found)) if found else 'end'}", (error.line, error.column)) from None
    rules: dict[str, Node] = {}
    for name, body in definitions:
        if name in rules:
            raise GrammarError(f"the rule '{name}' is defined twice", _place(name))
        rules[str(name)] = Node("sequence", parts=(body,), place=_place(name))
    if "root" not in rules:
        raise GrammarError("the grammar has no rule named 'root'")
    return rules


@cache
def _parser() -> Lark:
    return Lark(_NOTATION, parser="lalr", transformer=_ToNodes())


@v_args(inline=True)
class _ToNodes(Transformer[Token, Any]):
    def start(self, *definitions: tuple[Token, Node]) -> tuple[tuple[Token, Node], ...]:
        return definitions

    def definition(self, name: Token, body: Node) -> tuple[Token, Node]:
        return name, body

    def choice(self, *parts: Node) -> Node:
        return group("choice", parts)

    def sequence(self, *parts: Node) -> Node:
        return group("sequence", parts)

    def repeat(self, part: Node, operator: Token) -> Node:
        numbers = [int(text.strip() or UNBOUNDED) for text in operator[1:-1].split(",")]
        least, most = REPEATS.get(operator, (numbers[0], numbers[-1]))
        if least > most:
            raise GrammarError(f"the repetition {operator} is backwards", _place(operator))
        with located(_place(operator)):
            return repeat(part, least, most)

    def text(self, token: Token) -> Node:
        return Node("regex", "".join(re.escape(_character(piece, token)) for piece in _CHARACTER.findall(token[1:-1])))

    def characters(self, token: Token) -> Node:
        negated = token == "." or token.startswith("[^")
        pieces, ranges = _CHARACTER.findall(token[1 + negated : -1])[::-1], []
        while pieces:
            low = high = ord(_character(pieces.pop(), token))
            if len(pieces) > 1 and pieces[-1] == "-":
                pieces.pop()
                if (high := ord(_character(pieces.pop(), token))) < low:
                    raise GrammarError(f"a range in {token} is backwards", _place(token))
            ranges.append((low, high))
        chars = charset.complement(charset.union(ranges)) if negated else charset.union(ranges)
        return Node("regex", f"[{as_class_text(chars)}]" if chars else "(?!)")

    def name(self, token: Token) -> Node:
        return Node("name", str(token), place=_place(token))

    def token(self, token: Token) -> Node:
        with located(_place(token)):
            return Node("token", token_name(str(token)))


def _character(piece: str, token: Token) -> str:
    if len(piece) == 1:
        return piece
    if len(piece) > 2 and int(piece[2:], 16) <= 0x10FFFF:
        return chr(int(piece[2:], 16))
    if piece[1].isalnum() and piece[1] not in _ESCAPES:
        raise GrammarError(f"{piece} is not a valid escape", _place(token))
    return _ESCAPES.get(piece[1], piece[1])


def _place(token: Token) -> Location:
    return token.line or 1, token.column or 1
