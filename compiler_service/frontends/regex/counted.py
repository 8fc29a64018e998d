"""Lowers a regex to the texts that it matches whole, with its large repeats counted and not written out.

Written out, a repeat takes a state for each copy. A large one loses its bounds, which are then checked outside the
automaton: as a band's range of lengths, or as the count of a rule that loops.

    regex                       becomes
    [a-z]{1,20}                 one band of 21 states, since a small repeat is written out
    id-[0-9]{1,500}             one band: id-[0-9]+ in 5 states, of length 4 to 503
    (?=.{8,300}$)[a-z]+[0-9]    one band: [a-z]+[0-9], of length 8 to 300
    [a-z]{1,300}@[a-z]{1,400}   a chain of three bands, since the total length does not tell the two counts
    ([a-z]+,){1,500}            a loop that reads one band 1 to 500 times, since the body has no fixed length

Bands count by the length of the whole text. They can be intersected with anything, but count only one repeat, beside
any number of lookaheads that bound the length. Pieces count each repeat apart, but no assertion looks across a cut.
"""

from dataclasses import replace
from functools import lru_cache

from compiler_service.automata import bands, charset
from compiler_service.automata.bands import Band
from compiler_service.automata.charset import CharSet
from compiler_service.automata.dfa import ANY_TEXT
from compiler_service.frontends.regex import repeats
from compiler_service.frontends.regex.lower import full_matches
from compiler_service.frontends.regex.pieces import Chain, Loop, Piece, Union, matches, non_empty
from compiler_service.frontends.regex.reader import read_pattern, read_regex
from compiler_service.frontends.regex.tree import (
    ANYTHING,
    Assertion,
    Branch,
    Chars,
    End,
    Lookaround,
    Node,
    Nodes,
    Repeat,
    Start,
    descendants,
    has_assertion,
    is_fixed,
    width,
)
from guiderail_shared.grammar.bounds import UNBOUNDED

_OPTIONAL_BREAK = Repeat((Chars(charset.of("\n")),), 0, 1)


@lru_cache(maxsize=512)
def regex_piece(source: str) -> Piece:
    """Return the texts that `re.fullmatch(source, text)` accepts, as a piece."""
    return _union([_piece(whole) for whole in _full(read_regex(source))])


@lru_cache(maxsize=512)
def regex_bands(source: str) -> list[Band]:
    """Return the texts of `regex_piece` as a union of bands. What bands cannot count is written out."""
    return [band for whole in _full(read_regex(source)) for band in _bands(whole, UNBOUNDED)]


def needs_rules(source: str) -> bool:
    """Tell whether `regex_bands` would write out a large repeat that `regex_piece` counts."""
    return any(not has_assertion(whole) and _variants(whole) is None for whole in _full(read_regex(source)))


@lru_cache(maxsize=512)
def pattern_piece(source: str, loose: bool) -> Piece:
    """Return the texts in which a JSON Schema `pattern` certainly finds a match or, if `loose`, in which it may."""
    return _union([_piece(whole) for whole in _searched(source, loose)])


@lru_cache(maxsize=512)
def pattern_bands(source: str, loose: bool, longest: int) -> list[Band]:
    """Return the texts of `pattern_piece` as a union of bands, which is right only up to `longest` characters."""
    if not has_large_repeat(source):
        piece = pattern_piece(source, loose)
        if isinstance(piece, Band):
            return [piece]
    return [band for whole in _searched(source, loose) for band in _bands(whole, longest)]


@lru_cache(maxsize=512)
def has_large_repeat(pattern: str) -> bool:
    return any(map(repeats.has_large, _searched(pattern, False)))


def pattern_lengths(source: str) -> tuple[int, int]:
    """Return the fewest and the most characters in a text that certainly fits a `pattern`."""
    return width((Branch(_searched(source, False)),))


def cut(nodes: Nodes) -> Piece:
    """Cut a regex that has no assertion into pieces, so that each large repeat is counted."""
    if not repeats.has_large(nodes) or repeats.as_counted_repeat(nodes):
        return _band(nodes)
    match nodes:
        case (Branch(options),):
            large = [option for option in options if repeats.has_large(option)]
            small = tuple(option for option in options if option not in large)
            return Union(tuple(map(cut, large + [(Branch(small),)] * bool(small))))
        case (Repeat(body, least, most),):
            piece = cut(body)
            return Loop(non_empty(piece), 0 if matches(piece, "") else least, most)
    return Chain(tuple(map(cut, repeats.segments(nodes))))


def _union(parts: list[Piece]) -> Piece:
    return parts[0] if len(parts) == 1 else Union(tuple(parts))


def _piece(whole: Nodes) -> Piece:
    return _union([*_bands(whole, UNBOUNDED)]) if has_assertion(whole) else cut(whole)


def _band(nodes: Nodes) -> Band:
    counted = repeats.as_counted_repeat(nodes)
    return Band(full_matches(counted.unbounded), *counted.lengths) if counted else Band(full_matches(nodes))


def _bands(whole: Nodes, longest: int) -> list[Band]:
    """Return a regex's texts as bands. A leading lookahead with a large repeat gives bands of its own to intersect."""
    lookaheads = [
        node
        for node in _leading(whole)
        if isinstance(node, Lookaround) and node.is_ahead and repeats.has_large(node.body)
    ]
    whole, allowed = tuple(node for node in whole if node not in lookaheads), [Band(ANY_TEXT, 0, longest)]
    for look in lookaheads:
        alphabet = charset.union(span for one in descendants(whole) if isinstance(one, Chars) for span in one.members)
        options = (_as_length(option, alphabet) for option in _search((Start(), *look.body)))
        seen = [band for option in options for band in _bands(option, longest)]
        allowed = bands.intersection(allowed, bands.complement(seen) if look.is_negated else seen)
    longest = max((band.most for band in allowed), default=0)

    def within_length(repeat: Repeat) -> Repeat:
        """Drop an upper bound that no text is long enough to meet."""
        return replace(repeat, most=UNBOUNDED) if (repeat.most + 1) * width(repeat.body)[0] > longest else repeat

    if not repeats.as_counted_repeat(whole):
        whole = repeats.with_large_repeats(whole, within_length)
    return bands.intersection(allowed, [_band(variant) for variant in _variants(whole) or [whole]])


def _variants(nodes: Nodes) -> list[Nodes] | None:
    """Expand a regex to alternatives that one band each can count, such as `http` and `https` before a large repeat."""
    if not repeats.has_large(nodes):
        return [nodes]
    variants = repeats.unfolded(nodes, lambda node: not (is_fixed((node,)) or repeats.is_countable(node)))
    are_counted = all(repeats.as_counted_repeat(one) or not repeats.has_large(one) for one in variants or ())
    return variants if are_counted else None


def _as_length(nodes: Nodes, alphabet: CharSet) -> Nodes:
    """Rewrite "starts with so many of a class" as "is that long", if the class holds the text's whole alphabet."""
    match nodes:
        case (Repeat((Chars(members),), least), last) if last is ANYTHING:
            if charset.intersection(alphabet, members) == alphabet:
                return (replace(ANYTHING, least=least),)
    return nodes


def _leading(nodes: Nodes) -> Nodes:
    """Return the assertions before the first character."""
    return nodes[: next((at for at, node in enumerate(nodes) if not isinstance(node, Assertion)), len(nodes))]


def _alternatives(nodes: Nodes) -> list[Nodes]:
    """Take apart the branches that hide an anchor or a lookahead from a large repeat, as in `^$|^.{9,999}$`."""

    def opens(node: Node) -> bool:
        is_choice = isinstance(node, Branch) or (isinstance(node, Repeat) and node.most == 1)
        return is_choice and has_assertion((node,))

    return (repeats.has_large(nodes) and repeats.unfolded(nodes, opens)) or [nodes]


def _full(nodes: Nodes) -> list[Nodes]:
    """Return a regex's alternatives, without the anchors that a match of the whole text always meets."""
    options = map(_unanchored, _alternatives(nodes))
    return [option[:-1] if option and isinstance(option[-1], End) else option for option in options]


def _unanchored(nodes: Nodes) -> Nodes:
    leading = _leading(nodes)
    return *(node for node in leading if not isinstance(node, Start)), *nodes[len(leading) :]


@lru_cache(maxsize=512)
def _searched(source: str, loose: bool) -> tuple[Nodes, ...]:
    return tuple(_search(read_pattern(source, loose)))


def _search(nodes: Nodes) -> list[Nodes]:
    """Return alternatives that match the whole of any text in which the regex finds a match."""
    return [_to_the_end(_from_the_start(option)) for option in _alternatives(nodes)]


def _from_the_start(nodes: Nodes) -> Nodes:
    if any(map(_is_at_start, _leading(nodes))):
        return _unanchored(nodes)
    return ANYTHING, *map(_fewest, nodes[:1]), *nodes[1:]


def _to_the_end(nodes: Nodes) -> Nodes:
    if nodes and isinstance(end := nodes[-1], End):
        return nodes[:-1] + (_OPTIONAL_BREAK,) * end.or_last_break
    return *nodes[:-1], *map(_fewest, nodes[-1:]), ANYTHING


def _is_at_start(node: Node) -> bool:
    if isinstance(node, Lookaround) and node.is_ahead and not node.is_negated:
        return any(map(_is_at_start, _leading(node.body)))
    return isinstance(node, Start)


def _fewest(node: Node) -> Node:
    """Cut a repeat down to its least count. Beside free text, further matches can be taken for part of that text."""
    return replace(node, most=node.least) if isinstance(node, Repeat) else node
