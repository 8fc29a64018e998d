"""A compiled grammar and its stored form: a header, a checksum, and flat little-endian arrays in msgpack.

The rules need no vocabulary. Warm masks are an extra for the vocabularies that they were computed for. Kernels check no
bounds, so loading checks every index.
"""

import hashlib
import io
import struct
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar
from weakref import WeakValueDictionary

import msgpack
import numpy as np

from guiderail_shared.grammar.automaton import Automaton
from guiderail_shared.grammar.bounds import UNBOUNDED, Bounds
from guiderail_shared.grammar.multiples import Multiples
from guiderail_shared.grammar.rules import Edge, Lexeme, Rule, RuleCall, Special, Symbol
from guiderail_shared.jit import Bits, Ints

FORMAT_VERSION = 1
_MAGIC = b"GRSN"
# Version 2 adds sets and multiples. Only a snapshot that has those says so, and an older reader refuses only that.
_HEADER, _HEADER_2 = (_MAGIC + version.to_bytes(4, "little") for version in (FORMAT_VERSION, 2))
_PAYLOAD = len(_HEADER) + hashlib.sha256().digest_size
_LONGEST_NUMBER = 10_000
_EDGE = struct.Struct("<6i")  # source, symbol, target, ticks, mark, closes

Situation = tuple[bytes, int, int, int]  # automaton digest, state, length needed, room left
_Entry = TypeVar("_Entry")
_LOADED: WeakValueDictionary[object, Lexeme] = WeakValueDictionary()  # Snapshots share the lexemes that are equal.


class SnapshotError(ValueError):
    """The snapshot is damaged, of another format version, or unfit for the vocabulary."""


class WarmMask(NamedTuple):
    """A reach from the trie's root that the compiler computed ahead: the tokens inside a lexeme, and its exits."""

    situation: Situation
    inside: Bits
    exits: Ints


class RelaxedCheck(NamedTuple):
    """A constraint on a field that a relaxed tail does not enforce, and a snapshot of the values that keep it."""

    field: str
    keyword: str
    place: str
    snapshot: bytes


class Preface(NamedTuple):
    """What the API needs of a snapshot. It is stored first, so that the rules need not be read."""

    warnings: tuple[str, ...] = ()
    shortest: tuple[int, ...] | None = None  # The tokens of a cheap reply, if a decoder's vocabulary gave one.
    relaxed: tuple[str, ...] = ()  # The properties of its relaxed tail.
    checks: tuple[RelaxedCheck, ...] = ()
    shown: str = ""  # The source as a model may be shown it, if that was asked for.
    outline: str = ""  # The keywords that limit each value of a served schema, as JSON.

    @classmethod
    def read(cls, data: bytes) -> "Preface":
        """Read only the preface, from bytes that have passed `verify_checksum`."""
        unpacker = msgpack.Unpacker(io.BytesIO(data), max_buffer_size=len(data), use_list=False)
        unpacker.read_bytes(_PAYLOAD)
        unpacker.read_map_header()
        unpacker.skip()
        preface = unpacker.unpack()
        return _unpack_preface(*preface, unpacker.unpack() if unpacker.unpack() == "outline" else "")


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """A compiled grammar.

    It is immutable, and shared by any number of matchers. Of its fields, only `warnings` is public.
    """

    rules: tuple[Rule, ...]
    warnings: tuple[str, ...] = ()
    warm: Mapping[str, tuple[WarmMask, ...]] = field(default_factory=dict)  # by vocabulary fingerprint
    _: KW_ONLY
    shortest: tuple[int, ...] | None = None
    relaxed: tuple[str, ...] = ()
    checks: tuple[RelaxedCheck, ...] = ()
    shown: str = ""
    outline: str = ""
    costs: tuple[int, ...] = ()  # Of each rule, as `estimates` needs them. Only a snapshot that is served has them.

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(dict.fromkeys([edge.symbol for rule in self.rules for edges in rule.edges for edge in edges]))

    @cached_property
    def special_names(self) -> frozenset[str]:
        return frozenset(symbol.name for symbol in self.symbols if isinstance(symbol, Special))

    @cached_property
    def size(self) -> int:
        """An estimate of the bytes that the rules take in memory."""
        automata = sum(1500 + len(symbol.automaton.data) for symbol in self.symbols if isinstance(symbol, Lexeme))
        return automata + 200 * sum(len(rule.edges) for rule in self.rules)

    def to_bytes(self) -> bytes:
        symbols = _number(self.symbols)
        automata = _number(symbol.automaton for symbol in self.symbols if isinstance(symbol, Lexeme))
        payload = msgpack.packb(
            {
                "preface": [self.warnings, self.shortest, self.relaxed, self.checks, self.shown],
                **({"outline": self.outline} if self.outline else {}),  # Apart, so that a reader may skip it.
                "costs": self.costs,
                "automata": [automaton.data for automaton in automata],
                "symbols": [_pack_symbol(symbol, automata) for symbol in symbols],
                "rules": [_pack_rule(rule, symbols) for rule in self.rules],
                "warm": {
                    fingerprint: [(mask.situation, mask.inside.tobytes(), mask.exits.tobytes()) for mask in masks]
                    for fingerprint, masks in self.warm.items()
                },
            }
        )
        has_multiples = any(isinstance(symbol, Lexeme) and symbol.multiples for symbol in symbols)
        header = _HEADER_2 if has_multiples or any(rule.is_set for rule in self.rules) else _HEADER
        return header + hashlib.sha256(payload).digest() + payload

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Load what `to_bytes` gave. Raises `SnapshotError` if it is damaged or of another format version."""
        verify_checksum(data)
        try:
            fields = msgpack.unpackb(data[_PAYLOAD:], use_list=False)
            automata = [Automaton.of(words) for words in fields["automata"]]
            symbols = [_unpack_symbol(symbol, automata, len(fields["rules"])) for symbol in fields["symbols"]]
            rules = tuple(_unpack_rule(rule, symbols) for rule in fields["rules"])
            warm = {key: tuple(_unpack_warm(*mask) for mask in masks) for key, masks in fields["warm"].items()}
            preface = _unpack_preface(*fields["preface"], fields.get("outline", ""))
            costs = tuple(map(int, fields["costs"]))
            _below(0, len(rules))
        except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError, struct.error) as error:
            raise SnapshotError(f"the snapshot is malformed: {error}") from None
        return cls(rules, warm=warm, costs=costs, **preface._asdict())


def verify_checksum(data: bytes) -> None:
    """Raise unless these are the undamaged bytes of a snapshot in this format. Much cheaper than loading them."""
    if data[: len(_MAGIC)] != _MAGIC:
        raise SnapshotError("these bytes are not a snapshot")
    if data[: len(_HEADER)] not in (_HEADER, _HEADER_2):
        raise SnapshotError("the snapshot is not of format version 1 or 2; compile it again")
    if hashlib.sha256(data[_PAYLOAD:]).digest() != data[len(_HEADER) : _PAYLOAD]:
        raise SnapshotError("the snapshot is damaged: its checksum does not match")


def _number(entries: Iterable[_Entry]) -> dict[_Entry, int]:
    return {entry: index for index, entry in enumerate(dict.fromkeys(entries))}


def _below(index: Any, end: int) -> int:
    """Return an index from 0 up to `end`. Raises `ValueError` for anything else."""
    if type(index) is not int or not 0 <= index < end:
        raise ValueError(f"{index!r} is out of range")
    return index


def _unpack_preface(*fields: Any) -> Preface:
    warnings, shortest, relaxed, checks, shown, outline = fields
    tokens = None if shortest is None else tuple(map(int, shortest))
    # Adding to "" or b"" raises `TypeError` for any other type.
    warnings, relaxed = (tuple("" + text for text in texts) for texts in (warnings, relaxed))
    return Preface(warnings, tokens, relaxed, tuple(RelaxedCheck(*check) for check in checks), "" + shown, "" + outline)


def _pack_bounds(bounds: Bounds | None) -> Any:
    return bounds and (bounds.least, bounds.most, bounds.loop, bounds.slack.tobytes())


def _unpack_bounds(packed: Any, states: int) -> Bounds | None:
    if packed is None:
        return None
    least, most, loop, words = packed
    slack = np.frombuffer(words, np.int32).reshape(-1, states)
    return Bounds(_below(least, UNBOUNDED), _below(most, UNBOUNDED + 1), slack, _below(loop, len(slack)))


def _pack_symbol(symbol: Symbol, automata: Mapping[Automaton, int]) -> Any:
    match symbol:
        case Lexeme(automaton, length, taken, multiples):
            packed = automata[automaton], _pack_bounds(length), None if taken is None else sorted(taken)
            return (*packed, _pack_multiples(multiples)) if multiples else packed
        case Special(name):
            return name
        case RuleCall(rule):
            return rule
    return None


def _unpack_symbol(packed: Any, automata: list[Automaton], rules: int) -> Symbol:
    if packed is None:
        return None
    if isinstance(packed, str):
        return Special(packed)
    if isinstance(packed, int):
        return RuleCall(_below(packed, rules))
    index, *limits = packed
    key = automata[_below(index, len(automata))], *limits
    return _LOADED.get(key) or _LOADED.setdefault(key, _unpack_lexeme(*key))


def _unpack_lexeme(automaton: Automaton, length: Any, taken: Any, *multiples: Any) -> Lexeme:
    texts = None if taken is None else frozenset(b"" + text for text in taken)
    return Lexeme(
        automaton,
        _unpack_bounds(length, len(automaton)),
        texts,
        _unpack_multiples(*multiples[0]) if multiples else None,
    )


def _pack_multiples(multiples: Multiples) -> Any:
    fractions = multiples.least, multiples.most, multiples.step, *multiples.excluded
    return multiples.longest, multiples.is_integer, *map(str, fractions)


def _unpack_multiples(longest: int, is_integer: bool, *fractions: str) -> Multiples:
    least, most, step, *excluded = map(Fraction, fractions)
    if min([step, *excluded]) <= 0:
        raise ValueError("a divisor is not positive")
    return Multiples(step, least, most, _below(longest, _LONGEST_NUMBER), bool(is_integer), tuple(excluded))


def _pack_rule(rule: Rule, symbols: Mapping[Symbol, int]) -> Any:
    table = [_EDGE.pack(node, symbols[edge.symbol], *edge[1:]) for node, row in enumerate(rule.edges) for edge in row]
    packed = len(rule.edges), b"".join(table), sorted(rule.finals), _pack_bounds(rule.count), sorted(rule.required)
    return (*packed, True) if rule.is_set else packed


def _unpack_rule(packed: Any, symbols: list[Symbol]) -> Rule:
    nodes, words, finals, count, required, *is_set = packed
    table = list(_EDGE.iter_unpack(words))
    edges: list[list[Edge]] = [[] for _ in range(_below(nodes - 1, len(table) + 1) + 1)]
    for source, symbol, target, ticks, mark, closes in table:
        if not (0 <= source < nodes and 0 <= target < nodes and 0 <= symbol < len(symbols)):
            raise ValueError("an edge is out of range")
        edges[source].append(Edge(symbols[symbol], target, ticks != 0, mark, closes != 0))
    bounds = _unpack_bounds(count, nodes)
    return Rule(tuple(map(tuple, edges)), frozenset(finals), bounds, frozenset(required), any(is_set))


def _unpack_warm(situation: Any, inside: bytes, exits: bytes) -> WarmMask:
    digest, state, need, room = situation
    key = b"" + digest, int(state), int(need), int(room)
    return WarmMask(key, np.frombuffer(inside, np.uint32), np.frombuffer(exits, np.int32))
