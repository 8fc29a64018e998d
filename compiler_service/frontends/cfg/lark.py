"""Lowers a Lark grammar so that its texts are those which `lark.Lark(grammar)` parses.

That parser tries every terminal that it expects, but takes from each only the one match that `re.match` returns. A
terminal therefore becomes lexemes with limits on what may follow them. Priorities only choose among trees.
"""

from contextlib import suppress

from compiler_service import limits
from compiler_service.errors import GrammarError, located
from compiler_service.frontends.cfg import lark_loader
from compiler_service.frontends.regex.shadowing import shadowed_texts
from compiler_service.frontends.regex.symbols import terminal_symbols
from compiler_service.rules.builder import Builder
from compiler_service.rules.findings import advise_if_wide, is_wide
from compiler_service.rules.mutable_rule import START, MutableRule
from guiderail_shared.grammar.rules import Lexeme, RuleCall
from guiderail_shared.grammar.snapshot import Snapshot


def lower_lark(builder: Builder, source: str) -> Snapshot:
    bnf = lark_loader.load(source)
    top, rules = builder.rule(), {name: builder.rule() for name in bnf.rules}
    terminals = {name: _lexemes(builder, source, name, regex) for name, regex in bnf.terminals.items()}
    _warn_of_shadowed_branches(builder, source, bnf.terminals)
    ignored = [lexeme for name in bnf.ignored for lexeme in terminals[name]]

    def skip_ignored(rule: MutableRule, node: int) -> int:
        """Loop over ignored text at a node.

        It is read after each terminal, not before, so that it is read once however many may come next.
        """
        for lexeme in ignored:
            rule.edge(node, lexeme, node)
        return node

    top.edge(skip_ignored(top, START), rules["start"].call, top.node(final=True))
    for name, rule in rules.items():
        onward: dict[tuple[int, str], int] = {}  # Alternatives share their common prefixes.
        for alternative in bnf.rules[name]:
            node = START
            for symbol in alternative:
                if (node, symbol) not in onward:
                    target = onward[node, symbol] = rule.node()
                    for part in terminals.get(symbol, [rules[symbol].call] if symbol in rules else []):
                        rule.edge(node, part, target)
                    if symbol in terminals:
                        skip_ignored(rule, target)
                node = onward[node, symbol]
            rule.finals.add(node)
    with located(lark_loader.place_of(source, "start")):
        return builder.build()


def _warn_of_shadowed_branches(builder: Builder, source: str, terminals: dict[str, str]) -> None:
    with suppress(GrammarError), limits.budget(limits.SHADOWING_WORK):
        for name, regex in terminals.items():
            for text in shadowed_texts(regex):
                subject = "the terminal" if name.startswith("__ANON") else name
                cause = f"a branch of {subject} can never match: {text!r} is not read, since an earlier branch wins"
                place = lark_loader.place_of(source, name, regex) or (1, 1)
                builder.findings.warn(place, f"{cause}; put the longer branch first")


def _lexemes(builder: Builder, source: str, name: str, regex: str) -> list[Lexeme | RuleCall]:
    """Return the alternative symbols that read a terminal.

    Finding a terminal's place means searching the source, so it is done only when there is something to say.
    """

    def warn(message: str) -> None:
        builder.findings.warn(lark_loader.place_of(source, name, regex) or (1, 1), message)

    try:
        lexemes = terminal_symbols(builder, regex, warn)
    except GrammarError as error:
        raise GrammarError(error.reason, lark_loader.place_of(source, name, regex)) from None
    if wide := next(filter(is_wide, lexemes), None):
        advise_if_wide(builder.findings, lark_loader.place_of(source, name, regex) or (1, 1), name, wide)
    return lexemes
