"""Lowers a grammar so that its texts are those which llguidance accepts.

There, where a terminal ends depends on the others that the parser expects with it, its *rivals*. Here that becomes
limits on what may follow a lexeme, which are compiled away, so that the dead ends of a greedy lexer are trimmed too.

Usually each use of a terminal has the same rivals in all of its contexts, and the rules keep their shape. Otherwise the
contexts themselves become the nodes of one rule. If there are too many for that, `variants` tells most of them apart.
"""

from dataclasses import replace
from functools import cache, reduce
from operator import or_

from compiler_service.automata import dfa
from compiler_service.automata.bands import Band
from compiler_service.automata.dfa import NO_TEXT
from compiler_service.errors import GrammarError, located, refusing_ambiguity
from compiler_service.frontends.cfg.tree import RuleWriter
from compiler_service.frontends.guidance import reader
from compiler_service.frontends.guidance.contexts import Contexts, Use
from compiler_service.frontends.guidance.endings import pieces_read
from compiler_service.frontends.guidance.lexer import Lexer, next_bytes
from compiler_service.frontends.guidance.rivals import BEGINNING, Uses, UseSummary
from compiler_service.frontends.guidance.schemas import lower_json
from compiler_service.frontends.guidance.terminals import Terminals, TextTerminal
from compiler_service.frontends.guidance.variants import Ties, Variant, Variants
from compiler_service.frontends.regex.pieces import Piece, as_symbol
from compiler_service.rules.builder import Builder
from compiler_service.rules.findings import advise_if_wide
from compiler_service.rules.mutable_rule import START, MutableRule
from compiler_service.rules.neighbours import NO_BYTE
from compiler_service.rules.trim import EmptyGrammarError
from guiderail_shared.grammar.rules import RuleCall, Special, Symbol
from guiderail_shared.grammar.snapshot import Snapshot
from guiderail_shared.grammar.source import CompileOptions
from guiderail_shared.parser.earley import Parser

_ENDLESS = (
    "can never end: it or another terminal reads on over whatever may follow; narrow it, or use [lazy] or suffix="
)
_NARROWED = "competes with another terminal in some contexts, and gives way to it in a few more"


@refusing_ambiguity()
def lower_guidance(builder: Builder, source: str, options: CompileOptions) -> Snapshot:
    grammar = reader.read(source)
    with located(grammar.definitions["start"].place):
        return _Lowering(builder, grammar, options).run()


class _Lowering:
    """Runs the passes over one grammar, and writes its rules."""

    def __init__(self, builder: Builder, grammar: reader.ParsedGrammar, options: CompileOptions) -> None:
        self._builder, self._flags = builder, grammar.flags
        self._terminals = terminals = Terminals(grammar)
        self._rules = RuleWriter(Builder(), terminals.rules).run("start").rules
        self._schemas = {
            number: lower_json(node, options, builder.findings)
            for number, node in enumerate(terminals.all)
            if not isinstance(node, TextTerminal) and node.kind == "json"
        }
        first_bytes = [self._first_bytes(number) for number in range(len(terminals.all))]
        self._contexts = Contexts(self._rules, terminals, first_bytes, grammar.flags)
        self._uses = Uses(self._contexts.found, terminals)
        self._non_text_symbol = cache(self._new_non_text_symbol)
        self._for_rules, self._for_contexts = cache(self._new_for_rules), cache(self._new_for_contexts)

    def run(self) -> Snapshot:
        causes = [(text.place, f"{text.name} {_ENDLESS}") for text in self._uses.endless]
        if not self._uses.is_uniform and self._contexts.is_exhaustive and not self._has_counted_tie():
            self._write_contexts()
        else:
            variants = Variants(self._rules, self._contexts.found, self._uses, self._terminals)
            self._write_rules(variants)
            uneven_gaps = {one.terminal for one in self._uses.gaps.values() if not one.is_uniform}
            if texts := list(map(self._terminals.text, (*variants.narrowed(), *uneven_gaps))):
                others = f", and so do {len(texts) - 1} more" if texts[2:] else ", and so does 1 more" * bool(texts[1:])
                causes.append((texts[0].place, f"{texts[0].name} {_NARROWED}{others}"))
        for warning in causes:
            self._builder.findings.warn(*warning)
        try:
            return self._builder.build()
        except EmptyGrammarError as error:
            place, cause = next(iter(causes), (None, "a terminal reads as far as it can"))
            raise GrammarError(f"{error.reason}, since {cause}", place) from None

    def _write_rules(self, variants: Variants) -> None:
        """Copy the variants' rules into the builder, with real symbols in place of the terminals' numbers."""
        top, copies = self._builder.rule(), [self._builder.rule() for _ in variants.rules]
        top.finals.add(top.edge(self._gap(top, BEGINNING, START), copies[0].call))
        for rule, copy in zip(variants.rules, copies, strict=True):
            copy.edges, copy.finals = [[] for _ in rule.edges], set(rule.finals)
            if rule.count:
                copy.least, copy.most = rule.count.least, rule.count.most
            for node, edges in enumerate(rule.edges):
                for symbol, target, ticks, *_ in edges:
                    if isinstance(symbol, Special):
                        self._write_variant(copy, node, variants.all[int(symbol.name)], target)
                    else:
                        call = copies[symbol.rule].call if isinstance(symbol, RuleCall) else None
                        copy.edge(node, call, target, ticks=ticks)

    def _write_variant(self, rule: MutableRule, start: int, variant: Variant, target: int) -> None:
        use, number = variant.use, variant.use[0]
        if isinstance(self._terminals.all[number], TextTerminal):
            symbols = self._symbols(self._uses.texts.get(use) or _unseen(number), variant.rivals, variant.ties)
        else:
            symbols = [self._non_text_symbol(number)]
        end = target if self._terminals.ignored is None else rule.node()
        for symbol in symbols:
            rule.edge(start, symbol, end)
        if end != target:
            rule.edge(self._gap(rule, use, end), None, target)

    def _gap(self, rule: MutableRule, use: Use, start: int) -> int:
        """Write the ignored text after a use, and return the node where it ends.

        Ignored text is read after each terminal, not before, so that it is read once however many may come next.
        """
        summary = self._uses.gaps.get(use)
        if self._terminals.ignored is None or (summary and not summary.lexers):
            return start
        summary = summary or _unseen(self._terminals.ignored)
        end = rule.edge(start, None) if "ignore_once" in self._flags else start
        for symbol in self._symbols(summary, summary.rivals, Ties()):
            rule.edge(start, symbol, end)
        return end

    def _symbols(self, summary: UseSummary, rivals: frozenset[int], ties: Ties) -> list[Symbol]:
        number = summary.terminal
        lexer = self._contexts.lexer(rivals | {number})
        onward = (ending.goes_on.get(number, 0) & summary.following for ending in lexer.endings[number].values())
        meets_bound = self._terminals.text(number).is_counted and any(onward)
        return self._for_rules(lexer, number, summary.banned, meets_bound, ties)

    def _new_for_rules(self, lexer: Lexer, number: int, banned: int, meets_bound: bool, ties: Ties) -> list[Symbol]:
        tied = reduce(dfa.union, (self._terminals.text(other).band.texts for other in sorted(ties.partners)), NO_TEXT)
        keep, symbols = dfa.intersection if ties.hold else dfa.difference, []
        with located(self._terminals.text(number).place):
            for _, piece in pieces_read(lexer, number, banned=banned, meets_bound=meets_bound):
                if ties.partners and isinstance(piece, Band):
                    piece = replace(piece, texts=keep(piece.texts, tied))
                symbols.append(self._symbol(number, piece))
        return symbols

    def _write_contexts(self) -> None:
        """Write the whole grammar as one rule, with a node for each context."""
        rule, found = self._builder.rule(), self._contexts.found
        nodes = {context: rule.node() if at else START for at, context in enumerate(found)}
        rule.finals = {nodes[context] for context in found if context.is_complete}
        for context, node in nodes.items():
            for number, lexer in context.lexers.items():
                for read, symbol in self._for_contexts(lexer, number):
                    rule.edge(node, symbol, nodes[context.transitions[read]])
            for number in context.positions.keys() - context.lexers.keys():
                rule.edge(node, self._non_text_symbol(number), nodes[context.transitions[frozenset({number})]])

    def _new_for_contexts(self, lexer: Lexer, number: int) -> list[tuple[frozenset[int], Symbol]]:
        """Make a terminal's symbols, each with the terminals that it is read as.

        Of those that tie, the first reads the text for all.
        """
        with located(self._terminals.text(number).place):
            pieces = pieces_read(lexer, number, tells_ties=True)
            return [(read, self._symbol(number, piece)) for read, piece in pieces if number == min(read)]

    def _has_counted_tie(self) -> bool:
        """Tell whether a counted terminal ties with another.

        The lexer counts nothing, so it cannot tell on which texts the two match together.
        """
        ties = (read for context in self._contexts.found for read in context.transitions if len(read) > 1)
        return any(self._terminals.text(number).is_counted for read in ties for number in read)

    def _symbol(self, number: int, piece: Piece) -> Symbol:
        text, symbol = self._terminals.text(number), as_symbol(self._builder, piece)
        advise_if_wide(self._builder.findings, text.place, text.name, symbol)
        return symbol

    def _new_non_text_symbol(self, number: int) -> Symbol:
        terminal = self._terminals.all[number]
        assert not isinstance(terminal, TextTerminal)
        return self._builder.include(self._schemas[number]) if terminal.kind == "json" else Special(terminal.text)

    def _first_bytes(self, number: int) -> int:
        if number in self._schemas:
            return reduce(or_, (item.first_bytes for item, *_ in Parser(self._schemas[number].rules).start().threads))
        terminal = self._terminals.all[number]
        return next_bytes(terminal.band.texts) if isinstance(terminal, TextTerminal) else NO_BYTE


def _unseen(number: int) -> UseSummary:
    """Return the summary for a use that the search for contexts never reached: no rivals, and any byte may follow."""
    return UseSummary(number, following=-1)
