"""Finds a branch of a regex that `re.match` never takes, because an earlier one always matches a start of its text."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from compiler_service.automata import dfa
from compiler_service.automata.dfa import NO_TEXT, Dfa
from compiler_service.frontends.regex import repeats
from compiler_service.frontends.regex.counted import regex_piece
from compiler_service.frontends.regex.lower import first_matches, full_matches
from compiler_service.frontends.regex.pieces import Union, matches
from compiler_service.frontends.regex.reader import read_regex
from compiler_service.frontends.regex.terminals import terminal
from compiler_service.frontends.regex.tree import Branch, Nodes, Repeat, descendants


def shadowed_texts(source: str) -> Iterator[str]:
    """Yield, for each shadowed branch of a terminal, a text that the regex matches only through that branch."""
    nodes = repeats.with_large_repeats(read_regex(source, stands_alone=False), repeats.without_bounds)
    branches = dict.fromkeys(node for node in descendants(nodes) if isinstance(node, Branch))
    if not branches:
        return
    whole, read = full_matches(nodes), reduce(dfa.union, (texts for texts, _ in first_matches(nodes)), NO_TEXT)
    lost = dfa.difference(whole, read)
    for branch in branches if lost.finals else ():
        for at, option in enumerate(branch.options[1:], 1):
            if not dfa.intersection(full_matches(_with_options(nodes, branch, (option,))), lost).finals:
                continue
            others = full_matches(_with_options(nodes, branch, branch.options[:at] + branch.options[at + 1 :]))
            own = dfa.difference(whole, others)
            if own.finals and not dfa.intersection(own, read).finals and _is_lost(source, text := _example(own)):
                yield text


def _with_options(nodes: Nodes, branch: Branch, options: tuple[Nodes, ...]) -> Nodes:
    changed = list(nodes)
    for at, node in enumerate(nodes):
        if isinstance(node, Branch):
            kept = options if node is branch else tuple(_with_options(one, branch, options) for one in node.options)
            changed[at] = Branch(kept)
        elif isinstance(node, Repeat):
            changed[at] = replace(node, body=_with_options(node.body, branch, options))
    return tuple(changed)


def _is_lost(source: str, text: str) -> bool:
    """Tell whether the regex matches a text that the terminal never reads.

    The search ignores the bounds of large repeats, so what it finds is tried against them here.
    """
    return matches(regex_piece(source), text) and not matches(Union(terminal(source).pieces), text)


def _example(texts: Dfa) -> str:
    """Return one of the shortest texts, in visible characters where there is a choice."""
    found = {0: ""}
    for state in range(len(texts.moves)):  # They are numbered breadth first.
        for low, high, target in sorted(texts.ranges(state), key=lambda span: span[1] <= ord(" ")):
            found.setdefault(target, found[state] + chr(min(max(low, ord("!")), high)))
    return min((found[state] for state in sorted(texts.finals)), key=len)
