"""Reads a Lark grammar with Lark's own loader, which is kept from the file system and from runaway expansion."""

import re
from functools import partial
from typing import Any, NamedTuple

from lark.exceptions import VisitError
from lark.load_grammar import PackageResource, _parse_grammar, load_grammar, stdlib_loader

from compiler_service import limits
from compiler_service.errors import GrammarError, Location, location_in
from compiler_service.frontends.cfg.lark_size import check_rules, check_terminals

_POSITION = re.compile(r"line (\d+),? col(?:umn)? (\d+)")


class Bnf(NamedTuple):
    """A grammar in plain BNF: each rule's alternatives as symbol names, and each terminal's regex."""

    rules: dict[str, list[list[str]]]
    terminals: dict[str, str]
    ignored: list[str]


def load(source: str) -> Bnf:
    """Parse a Lark grammar and expand it to BNF. Whatever Lark finds wrong with it is a `GrammarError`."""
    if gbnf := re.search(r"^[\w-]+[ \t]*::=", source, re.MULTILINE):
        raise GrammarError("'::=' is GBNF, not Lark", location_in(source, gbnf.end() - 3))
    try:
        check_terminals(_parse_grammar(source, "<string>"))  # type: ignore[no-untyped-call]
        grammar, _ = load_grammar(source, "<string>", [partial(_bundled, source)], False)  # type: ignore[no-untyped-call]
        _refuse_declared(source, grammar)
        check_rules(grammar.rule_defs)
        terminals, rules, ignored = grammar.compile(["start"], set())
    except VisitError as error:
        raise _translated(source, error.orig_exc) from None
    except (GrammarError, MemoryError):
        raise
    except Exception as error:  # On a broken grammar, Lark's loader raises errors of nearly every type.
        raise _translated(source, error) from None
    alternatives: dict[str, list[list[str]]] = {"start": []}
    for rule in rules:
        alternatives.setdefault(rule.origin.name, []).append([symbol.name for symbol in rule.expansion])
    if not alternatives["start"]:
        raise GrammarError("the grammar has no rule named 'start'")
    return Bnf(alternatives, {terminal.name: terminal.pattern.to_regexp() for terminal in terminals}, ignored)


def place_of(source: str, name: str, regex: str | None = None) -> Location | None:
    """Find where a symbol is defined or, failing that, first written. Lark keeps no positions."""
    name = re.escape(name)
    for pattern in (
        rf"^[ \t]*[?!]*({name})\b[^:\n]*:",
        rf"\b({name})\b",
        *([f"({re.escape(regex)})"] if regex else []),
    ):
        if found := re.search(pattern, source, re.MULTILINE):
            return location_in(source, found.start(1))
    return None


def _bundled(source: str, base: Any, path: str) -> tuple[PackageResource, str]:
    """Load an `%import` from the grammars that come with Lark, and refuse any other.

    Lark asks this first. By never raising `OSError`, it keeps Lark from going on to look for files.
    """
    if base is None or isinstance(base, PackageResource):
        try:
            return stdlib_loader(base, path)
        except OSError:
            pass
    name = path.removesuffix(".lark").replace("/", ".")
    raise GrammarError(f"cannot import '{name}': only the grammars that come with Lark can be", place_of(source, name))


def _translated(source: str, error: BaseException) -> GrammarError:
    if isinstance(error, RecursionError):
        return limits.GRAMMAR_DEPTH.error()
    message = str(error).strip().partition("\n")[0] or "the grammar is broken"
    if found := _POSITION.search(message):
        return GrammarError(message[: found.start()].removesuffix("at ").rstrip(", "), (int(found[1]), int(found[2])))
    named = re.search(r"'([\w.]+)'", message) or re.search(r"(?:rule |terminal |: |\()([\w.]+)", message)
    return GrammarError(message, place_of(source, named[1]) if named else None)


def _refuse_declared(source: str, grammar: Any) -> None:
    for name, (tree, _) in grammar.term_defs:
        if tree is None:
            reason = f"%declare {name} gives a terminal no text, so it cannot be generated"
            raise GrammarError(reason, place_of(source, name))
