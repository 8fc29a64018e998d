"""Moves sequences into seats and out of them, and keeps each one's objects and its seat's arrays in step."""

import itertools
from functools import lru_cache

import numpy as np

from decode_service.config import Capacity
from decode_service.engine.arrays import Record, lazy_zeros, record_type
from decode_service.engine.cache.radix import common_length
from decode_service.engine.messages import FINISHES, MODES, TokenOrigin, kind_of
from decode_service.engine.seats import PLAIN, Seat, Seats
from decode_service.engine.sequence import Sequence
from decode_service.engine.structured.transitions import TransitionTable
from guiderail_shared.jit import Bits, Longs
from guiderail_shared.masks import walk

_MOST_TOP_K = 1 << 24  # As much as a float32 holds exactly.


class PersistentBatch:
    """The running sequences. Kernels work on `seats`, and Python sees a sequence only where they stop."""

    def __init__(self, capacity: Capacity, vocabulary_size: int, transitions: TransitionTable) -> None:
        count, _ = shape = capacity.page_table_shape
        tokens, kinds, page_table = (lazy_zeros(shape, dtype) for dtype in (np.int32, np.uint8, np.int32))
        stops = np.zeros((count, (vocabulary_size + 31) // 32), np.uint32)
        records = np.zeros(count, record_type(Seat))
        self.seats = Seats(records, tokens, kinds, page_table, np.zeros(count, np.int64), stops)
        self.records: list[Record] = list(records)  # Views, which are quicker to index than the array.
        self.sequences: dict[int, Sequence] = {}
        self.transitions = transitions
        self._vocabulary_size = vocabulary_size
        self._empty = list(reversed(range(count)))
        self._serials = itertools.count(1)
        self._prefixes: dict[int, bytes] = {}  # By seat, the slots of its prompt.
        self._prefix_order: Longs | None = None

    @property
    def prefix_order(self) -> Longs:
        """The seats, in an order in which those that read the same prefix are adjacent. Attention reads it once."""
        if self._prefix_order is None:
            self._prefix_order = np.array(sorted(self._prefixes, key=self._prefixes.__getitem__), np.int64)
        return self._prefix_order

    def seat(self, sequence: Sequence) -> None:
        """Give a sequence an empty seat."""
        request, seats, length = sequence.request, self.seats, len(sequence.tokens)
        sampling, due = request.sampling, [token.id for token in sequence.reply.due]
        sequence.seat = index = self._empty.pop()
        self.sequences[index] = sequence
        seats.records[index] = Seat(
            request.id,
            next(self._serials),
            MODES.index(request.mode),
            hash(request.cache_salt),
            hash((request.cache_salt, request.snapshot and request.snapshot.key)),
            len(request.prompt),
            min(sampling.min_tokens, sampling.max_tokens),
            sampling.temperature,
            min(max(sampling.top_k, 0), _MOST_TOP_K),
            sampling.top_p,
            sampling.min_p,
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            bool(sampling.logit_bias),
            -1 if sampling.top_logprobs is None else sampling.top_logprobs,
            request.has_prose,
            request.reports_wishes,
            reported=length - len(sequence.unreported),
            length=length,
            decided=length + len(due),
        )
        seats.tokens[index, :length] = sequence.tokens
        if due:
            seats.tokens[index, length : length + len(due)] = due
            seats.kinds[index, length : length + len(due)] = [token.kind for token in sequence.reply.due]
        if sequence.unreported:
            seats.kinds[index, length - len(sequence.unreported) : length] = [one.kind for one in sequence.unreported]
        marks = request.reasoning.ending[:1] if request.reasoning else ()
        seats.stops[index] = _bits_of(sampling.stop_tokens, marks, self._vocabulary_size)
        self.push_reply(sequence)

    def unseat(self, sequence: Sequence) -> int:
        """Empty a sequence's seat, and leave it all that it needs to go on. Returns how many tokens are computed."""
        index = self._index(sequence)
        record = self.records[index]
        computed = min(record["computed"], record["length"]) if sequence.is_decoding else sequence.computed
        self.pull_reply(sequence)
        self.pull_lease(sequence)
        sequence.tokens = sequence.tokens.copy()
        if record["reported"] == record["length"]:
            sequence.unreported = []
        record["serial"] = record["finish"] = record["is_decoding"] = record["start"] = record["end"] = 0
        sequence.seat, sequence.is_decoding = None, False
        del self.sequences[index]
        self._prefixes.pop(index, None)
        self._empty.append(index)
        return int(computed)

    def schedule_chunk(self, sequence: Sequence, start: int) -> None:
        """Have the next step run a sequence's tokens from `start` to the end of its lease."""
        index, slots, seats = self._index(sequence), sequence.lease.slots, self.seats
        record = self.records[index]
        # The seat's last sequence has often left the same prefix in the page table, which the device then has too.
        seats.synced[index] = common_length(seats.page_table[index, : seats.synced[index]], slots)
        seats.page_table[index, : len(slots)] = slots
        record["start"] = record["computed"] = start
        record["end"] = record["held"] = len(slots)
        if not sequence.is_decoding:
            self._prefixes[index], self._prefix_order = slots.tobytes(), None
            record["is_decoding"] = sequence.is_decoding = not sequence.pending
            record["cached_tokens"] = sequence.cached_tokens or 0

    def pull_lease(self, sequence: Sequence) -> None:
        """Bring a sequence's tokens and its lease up to date, as views of its seat."""
        if sequence.is_decoding:
            index = self._index(sequence)
            sequence.tokens = self.seats.tokens[index, : self.records[index]["length"]]
            sequence.lease.slots = self.seats.page_table[index, : self.records[index]["held"]]

    def pull_reply(self, sequence: Sequence) -> None:
        """Tell a sequence's reply of the routine tokens that kernels have taken."""
        record = self.records[self._index(sequence)]
        if count := int(record["decided"]) - sequence.decided:
            node = None if record["node"] == PLAIN else self.transitions.objects[record["node"]]
            sequence.reply.skip(count, node and node.state, node and node.closing)
            sequence.decided += count

    def push_reply(self, sequence: Sequence) -> None:
        """Tell the kernels where a sequence's reply stands, and how far they may take it."""
        index, reply = self._index(sequence), sequence.reply
        record = self.records[index]
        sequence.decided = decided = int(record["decided"])
        if reply.finish:
            record["node"], record["limit"], record["routine_limit"] = PLAIN, decided, 0
            record["finish"] = 0 if reply.due else FINISHES.index((reply.finish, reply.is_closed))
            return
        room, part = reply.routine
        previous = self.seats.tokens.item(index, decided - 1) if decided > len(sequence.request.prompt) else None
        grammar, state = reply.grammar, reply.state
        record["node"] = self.transitions.node(grammar, state, previous) if grammar and state else PLAIN
        record["limit"], record["routine_limit"] = decided + reply.room, 0 if sequence.is_scored else decided + room
        record["closes"], record["kind"] = reply.closes, kind_of(TokenOrigin.SAMPLED, part)

    def clear_transitions(self) -> None:
        """Empty the transition table. No step may have been prepared for sampling and not yet settled."""
        for sequence in self.sequences.values():
            self.pull_reply(sequence)
        self.transitions.clear()
        for sequence in self.sequences.values():
            self.push_reply(sequence)

    @staticmethod
    def _index(sequence: Sequence) -> int:
        assert sequence.seat is not None
        return sequence.seat


@lru_cache(maxsize=64)
def _bits_of(tokens: frozenset[int], more: tuple[int, ...], size: int) -> Bits:
    bits: Bits = np.zeros((size + 31) // 32, np.uint32)
    walk.allow(bits, np.array([token for token in (*tokens, *more) if 0 <= token < size], np.int32).tobytes())
    return bits
