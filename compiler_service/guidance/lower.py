"""Lowers a grammar so that its texts are those which llguidance accepts.

There, where a terminal ends depends on the others that the parser expects with it, its *rivals*. Here that becomes
limits on what may follow a lexeme, which are compiled away, so that the dead ends of a greedy lexer are trimmed too.

Usually each use of a terminal has the same rivals in all of its contexts, and the rules keep their shape. Otherwise the
contexts themselves become the nodes of one rule. If there are too many for that, a use takes all of its rivals at once.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, reduce
from operator import or_

from compiler_service.automata import dfa
from compiler_service.automata.bands import Band
from compiler_service.automata.dfa import Dfa
from compiler_service.cfg.tree import RuleWriter
from compiler_service.errors import GrammarError, located
from compiler_service.guidance import reader
from compiler_service.guidance.contexts import Contexts, Use
from compiler_service.guidance.lexer import ALWAYS, END, Lexer, next_bytes, not_before
from compiler_service.guidance.rivals import BEGINNING, Readings, Uses
from compiler_service.guidance.schemas import lower_json
from compiler_service.guidance.terminals import Terminals, Text
from compiler_service.regex.counted import cut
from compiler_service.regex.lower import full_matches
from compiler_service.regex.pieces import Chain, Loop, Piece, Union, as_symbol, matches, non_empty
from compiler_service.regex.tree import is_fixed
from compiler_service.report import advise_if_wide
from compiler_service.rules.builder import Builder
from compiler_service.rules.draft import START, Draft
from compiler_service.rules.trim import EmptyGrammarError
from compiler_service.warming import refusing_ambiguity
from shared.bounds import UNBOUNDED
from shared.grammar import Call, Special, Symbol
from shared.parser import Parser
from shared.plan import Options
from shared.snapshot import Snapshot

_ENDLESS = (
    "can never end: it or another terminal reads on over whatever may follow; narrow it, or use [lazy] or suffix="
)
_NARROWED = "competes with other terminals in only some of its contexts, but gives way to them in all"


@refusing_ambiguity()
def lower_guidance(builder: Builder, source: str, options: Options) -> Snapshot:
    grammar = reader.read(source)
    with located(grammar.definitions["start"].place):
        return _Lowering(builder, grammar, options).run()


class _Lowering:
    def __init__(self, builder: Builder, grammar: reader.Grammar, options: Options) -> None:
        self._builder, self._flags = builder, grammar.flags
        self._terminals = terminals = Terminals(grammar)
        self._rules = RuleWriter(Builder(), terminals.rules).run("start").rules
        self._schemas = {
            number: lower_json(node, options, builder.findings)
            for number, node in enumerate(terminals.all)
            if not isinstance(node, Text) and node.kind == "json"
        }
        first_bytes = [self._first_bytes(number) for number in range(len(terminals.all))]
        self._contexts = Contexts(self._rules, terminals, first_bytes, grammar.flags)
        self._uses = Uses(self._contexts.found, terminals)
        self._whole = cache(self._new_whole)
        self._lexemes = cache(self._new_lexemes)

    def run(self) -> Snapshot:
        uneven, causes = self._uses.uneven, [(text.place, f"{text.name} {_ENDLESS}") for text in self._uses.endless]
        if uneven and self._contexts.is_whole and not self._has_counted_tie():
            self._write_contexts()
        else:
            self._write_rules()
            causes += ((text.place, f"{text.name} {_NARROWED}") for text in uneven)
        for warning in causes:
            self._builder.findings.warn(*warning)
        try:
            return self._builder.build()
        except EmptyGrammarError as error:
            place, cause = next(iter(causes), (None, "a terminal reads as far as it can"))
            raise GrammarError(f"{error.reason}, since {cause}", place) from None

    def _write_rules(self) -> None:
        top, drafts = self._builder.rule(), [self._builder.rule() for _ in self._rules]
        top.finals.add(top.edge(self._gap(top, BEGINNING, START), drafts[0].call))
        for index, (rule, draft) in enumerate(zip(self._rules, drafts, strict=True)):
            draft.edges, draft.finals = [[] for _ in rule.edges], set(rule.finals)
            if rule.count:
                draft.least, draft.most = rule.count.least, rule.count.most
            for node, (symbol, target, ticks, *_) in (
                (node, edge) for node, row in enumerate(rule.edges) for edge in row
            ):
                if isinstance(symbol, Special):
                    self._write_use(draft, node, (int(symbol.name), index, target))
                else:
                    draft.edge(
                        node, drafts[symbol.rule].call if isinstance(symbol, Call) else None, target, ticks=ticks
                    )

    def _write_use(self, rule: Draft, start: int, use: Use) -> None:
        number, _, target = use
        is_text = isinstance(self._terminals.all[number], Text)
        symbols = self._symbols(self._uses.texts.get(use) or _unseen(number)) if is_text else [self._whole(number)]
        end = target if self._terminals.ignored is None else rule.node()
        for symbol in symbols:
            rule.edge(start, symbol, end)
        if end != target:
            rule.edge(self._gap(rule, use, end), None, target)

    def _gap(self, rule: Draft, use: Use, start: int) -> int:
        """Ignored text is read after each terminal, not before, so that it is read once however many may come next."""
        readings = self._uses.gaps.get(use)
        if self._terminals.ignored is None or (readings and not readings.lexers):
            return start
        end = rule.edge(start, None) if "ignore_once" in self._flags else start
        for symbol in self._symbols(readings or _unseen(self._terminals.ignored)):
            rule.edge(start, symbol, end)
        return end

    def _symbols(self, readings: Readings) -> list[Symbol]:
        number, text = readings.terminal, self._terminals.text(readings.terminal)
        lexer = self._contexts.lexer(readings.rivals | {number})
        meets_bound = text.is_counted and any(
            one.goes_on.get(number, 0) & readings.following for one in lexer.endings[number].values()
        )
        return [symbol for _, symbol in self._lexemes(number, lexer, readings.banned, meets_bound, False)]

    def _write_contexts(self) -> None:
        rule, found = self._builder.rule(), self._contexts.found
        nodes = {context: rule.node() if at else START for at, context in enumerate(found)}
        rule.finals = {nodes[context] for context in found if context.is_complete}
        for context, node in nodes.items():
            for number, lexer in context.lexers.items():
                for read, symbol in self._lexemes(number, lexer, 0, True, True):
                    if number == min(read):
                        rule.edge(node, symbol, nodes[context.steps[read]])
            for number in context.places.keys() - context.lexers.keys():
                rule.edge(node, self._whole(number), nodes[context.steps[frozenset({number})]])

    def _has_counted_tie(self) -> bool:
        """The lexer counts nothing, so it cannot tell on which texts a counted terminal matches along with another."""
        ties = (read for context in self._contexts.found for read in context.steps if len(read) > 1)
        return any(self._terminals.text(number).is_counted for read in ties for number in read)

    def _new_lexemes(
        self, number: int, lexer: Lexer, banned: int, meets_bound: bool, tells_ties: bool
    ) -> list[tuple[frozenset[int], Symbol]]:
        """The symbols that read a terminal. If it `tells_ties`, each comes with all terminals that its texts match."""
        text = self._terminals.text(number)

        def parts(but: int | None) -> Iterator[tuple[frozenset[int], Dfa, int]]:
            grouped = lexer.texts(number, lambda one: (one.read if tells_ties else frozenset(), one.banned(but=but)))
            return ((read, texts, banned | more) for (read, more), texts in grouped.items())

        pieces: list[tuple[frozenset[int], Piece]] = []
        with located(text.place):
            if text.nodes is None:
                for read, texts, ahead in parts(None):
                    pieces.append((read, replace(text.band, texts=texts, followed_by=not_before(ahead))))
                if meets_bound and (most := text.band.most) < UNBOUNDED:
                    pieces += (
                        (read, Band(texts, most, most, not_before(ahead))) for read, texts, ahead in parts(number)
                    )
            elif any(taken & ALWAYS for taken in lexer.rivals[number].values()):
                exact = full_matches(text.nodes)
                for read, texts, ahead in parts(None):
                    pieces.append((read, Band(dfa.intersection(texts, exact), followed_by=not_before(ahead))))
            else:
                but = number if is_fixed(text.nodes) else None
                ahead = reduce(or_, (ending.banned(but=but) for ending in lexer.endings[number].values()), banned)
                pieces.append((frozenset({number}), _followed_by(non_empty(cut(text.nodes)), not_before(ahead))))
            symbols = [(read, as_symbol(self._builder, piece)) for read, piece in pieces]
        for _, symbol in symbols:
            advise_if_wide(self._builder.findings, text.place, text.name, symbol)
        return [*symbols]

    def _new_whole(self, number: int) -> Symbol:
        terminal = self._terminals.all[number]
        assert not isinstance(terminal, Text)
        return self._builder.include(self._schemas[number]) if terminal.kind == "json" else Special(terminal.text)

    def _first_bytes(self, number: int) -> int:
        if number in self._schemas:
            return reduce(or_, (item.first_bytes for item, *_ in Parser(self._schemas[number].rules).start().threads))
        return next_bytes(terminal.band.texts) if isinstance(terminal := self._terminals.all[number], Text) else END


def _unseen(number: int) -> Readings:
    return Readings(number, following=-1)


def _followed_by(piece: Piece, rest: Dfa) -> Piece:
    """The same texts, none of them empty, with a limit on what follows their last band."""
    match piece:
        case Band():
            return replace(piece, followed_by=rest)
        case Union(parts):
            return Union(tuple(_followed_by(part, rest) for part in parts))
        case Loop(body, least, most):
            fewer = Loop(body, max(least - 1, 0), most if most == UNBOUNDED else most - 1)
            return Chain((fewer, _followed_by(body, rest)))
        case Chain(parts):
            ending = Chain((*parts[:-1], _followed_by(non_empty(parts[-1]), rest)))
            return Union((ending, _followed_by(Chain(parts[:-1]), rest))) if matches(parts[-1], "") else ending
