"""Reads a Lark grammar with Lark's own loader, which is kept from the file system and from runaway expansion."""

import re
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

from lark import Tree
from lark.exceptions import LarkError, VisitError
from lark.load_grammar import PackageResource, load_grammar, stdlib_loader

from compiler_service import limits
from compiler_service.automata.graph import reachable
from compiler_service.errors import GrammarError, Place

_POSITION = re.compile(r"line (\d+),? col(?:umn)? (\d+)")


class Bnf(NamedTuple):
    """Each rule's alternatives as symbol names, and each terminal's regex."""

    rules: dict[str, list[list[str]]]
    terminals: dict[str, str]
    ignored: list[str]


def load(source: str) -> Bnf:
    if gbnf := re.search(r"^[\w-]+[ \t]*::=", source, re.MULTILINE):
        raise GrammarError("'::=' is GBNF, not Lark", position(source, gbnf.end() - 3))
    try:
        grammar, _ = load_grammar(source, "<string>", [partial(_bundled, source)], False)  # type: ignore[no-untyped-call]
        _check_expansion(source, grammar)
        terminals, rules, ignored = grammar.compile(["start"], set())
    except VisitError as error:
        raise _translated(source, error.orig_exc) from None
    except GrammarError:
        raise
    except (LarkError, AssertionError, re.error, ValueError, OverflowError, KeyError) as error:
        raise _translated(source, error) from None
    alternatives: dict[str, list[list[str]]] = {"start": []}
    for rule in rules:
        alternatives.setdefault(rule.origin.name, []).append([symbol.name for symbol in rule.expansion])
    if not alternatives["start"]:
        raise GrammarError("the grammar has no rule named 'start'")
    return Bnf(alternatives, {terminal.name: terminal.pattern.to_regexp() for terminal in terminals}, ignored)


def position(source: str, offset: int) -> Place:
    return source.count("\n", 0, offset) + 1, offset - source.rfind("\n", 0, offset)


def place_of(source: str, name: str, regex: str | None = None) -> Place | None:
    """Where a symbol is defined or, failing that, first written. Lark keeps no positions."""
    name = re.escape(name)
    for pattern in (
        rf"^[ \t]*[?!]*({name})\b[^:\n]*:",
        rf"\b({name})\b",
        *([f"({re.escape(regex)})"] if regex else []),
    ):
        if found := re.search(pattern, source, re.MULTILINE):
            return position(source, found.start(1))
    return None


def _bundled(source: str, base: Any, path: str) -> tuple[PackageResource, str]:
    """Lark asks this first. By never raising `OSError`, it keeps Lark from going on to look for files."""
    if base is None or isinstance(base, PackageResource):
        try:
            return stdlib_loader(base, path)
        except OSError:
            pass
    name = path.removesuffix(".lark").replace("/", ".")
    raise GrammarError(f"cannot import '{name}': only the grammars that come with Lark can be", place_of(source, name))


def _translated(source: str, error: BaseException) -> GrammarError:
    if isinstance(error, RecursionError):
        return GrammarError("the grammar is past the limit on nesting")
    message = str(error).strip().partition("\n")[0] or "the grammar is broken"
    if found := _POSITION.search(message):
        return GrammarError(message[: found.start()].removesuffix("at ").rstrip(", "), (int(found[1]), int(found[2])))
    named = re.search(r"'([\w.]+)'", message)
    return GrammarError(message, place_of(source, named[1]) if named else None)


def _check_expansion(source: str, grammar: Any) -> None:
    """Lark writes every option and reference out in full, so a few lines can ask for more than any memory."""
    for name, (tree, _) in grammar.term_defs:
        if tree is None:
            raise GrammarError(
                f"%declare {name} gives a terminal no text, so it cannot be generated", place_of(source, name)
            )
    sizes = [_fold(tree, lambda _, sizes: 1 + sum(sizes)) for _, (tree, _) in grammar.term_defs]
    counts = [_fold(tree, _alternatives) for _, _, tree, _ in grammar.rule_defs]
    limits.EXPANSIONS.check(max(sum(sizes) // 8, sum(counts)))
    templates = [(name, tree) for name, parameters, tree, _ in grammar.rule_defs if parameters]
    number = {name: index for index, (name, _) in enumerate(templates)}
    uses = [(index, use) for index, (_, tree) in enumerate(templates) for use in tree.find_data("template_usage")]
    links = [(index, number.get(use.children[0].name, index)) for index, use in uses]
    for (index, use), (_, used) in zip(uses, links, strict=True):
        if len(list(use.find_data("template_usage"))) > 1 and index in reachable([used], links):
            raise GrammarError(
                f"the template '{templates[index][0]}' expands without end", place_of(source, templates[index][0])
            )


def _fold(root: Tree[Any], combine: Callable[[Tree[Any], list[int]], int]) -> int:
    """A value for a tree from those of its children. Shared subtrees are visited once."""
    done: dict[int, int] = {}

    def value(tree: Any, depth: int) -> int:
        if isinstance(tree, Tree) and id(tree) not in done:
            limits.GRAMMAR_DEPTH.check(depth // 3)  # Lark has three nodes for each pair of brackets.
            done[id(tree)] = combine(tree, [value(child, depth + 1) for child in tree.children])
        return done.get(id(tree), 1)

    return value(root, 0)


def _alternatives(tree: Tree[Any], counts: list[int]) -> int:
    if tree.data == "expansions":
        return sum(counts)
    if tree.data == "maybe":
        return counts[0] + 1
    if tree.data != "expr":
        return prod(counts)
    operator, *bounds = tree.children[1:]
    limits.EXPANSIONS.check(counts[0])
    if operator != "~":
        return {"?": counts[0] + 1, "+": 1, "*": 2}[str(operator)]
    least, most = int(str(bounds[0])), int(str(bounds[-1]))
    return 1 if most >= 50 else sum(counts[0] ** times for times in range(max(least, 0), most + 1))  # Lark's threshold.
