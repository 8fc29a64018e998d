"""Prepares the sampling of a step that has been launched, while the device computes its logits.

Any earlier step has been settled by then, so each seat's node is known, and its draft leads from there to the node of
each row.
"""

from collections import Counter
from contextlib import suppress
from hashlib import blake2b
from weakref import WeakKeyDictionary

import numpy as np

from decode_service.engine.arrays import Record, Records
from decode_service.engine.persistent_batch import PersistentBatch
from decode_service.engine.sampling import NO_MASK, Biases, Penalties, SamplingBatch
from decode_service.engine.scheduling.throttle import GrammarThrottle
from decode_service.engine.seats import PLAIN, Seats
from decode_service.engine.sequence import Sequence
from decode_service.engine.step.packing import Step
from decode_service.engine.structured.transitions import NO_EDGE, Transitions, find_edge, masking, use_masks
from guiderail_shared.jit import Floats, Ints, Longs, bare_kernel, kernel

_LAST_RESORT = -1e30  # Below any real logit, yet above a masked one: the grammar overrules `min_tokens`.
_NOISE_WEIGHTS = 256.0 ** -np.arange(1, 4)  # Of its bytes, which are as many as a float32 holds exactly.
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _NOISE = range(5)


class SamplingPreparer:
    """Makes each step's `SamplingBatch`."""

    def __init__(self, batch: PersistentBatch, throttle: GrammarThrottle, counts: Counter[str]) -> None:
        self._batch, self._throttle, self._counts = batch, throttle, counts
        self._offsets: WeakKeyDictionary[Sequence, dict[bool, tuple[Ints, Floats]]] = WeakKeyDictionary()

    def prepare(self, step: Step) -> SamplingBatch:
        """Find each row's masks and settings. A part that ran ahead in vain is dropped."""
        seats, rows = self._batch.seats, step.rows
        masks, settings = np.empty((len(rows), 2), np.int32), np.empty((len(rows), 5), np.float32)
        missing = np.empty(len(rows), np.int64)
        count = _follow_drafts(seats, self._batch.transitions.arrays, step.parts, rows, missing)
        loaded = self._load(rows[missing[:count]]) if count else 0
        masked, is_noisy, is_penalized, is_biased = _fill_in(
            seats.records, self._batch.transitions.arrays, rows, masks, settings
        )
        self._counts["state_hit"] += max(masked - loaded, 0)
        if is_noisy:
            noisy = np.flatnonzero(settings[:, _TEMPERATURE])
            settings[noisy, _NOISE] = self._noise(rows[noisy])
        penalties = Penalties(seats.tokens.reshape(-1), *_penalties(seats, rows)) if is_penalized else None
        return SamplingBatch(rows, masks, settings, penalties, self._biases(rows) if is_biased else None)

    def _load(self, rows: Records) -> int:
        """Load the nodes of these rows, and count them."""
        seats = dict(zip(rows["node"].tolist(), rows["seat"].tolist(), strict=True))
        for node, index in seats.items():
            sequence = self._batch.sequences[index]
            assert sequence.reply.grammar
            # A real fault will show again, and be reported, when the sequence gets there.
            with self._throttle.timing(sequence.request.id), suppress(Exception):
                self._batch.transitions.load(sequence.reply.grammar, node)
        return len(seats)

    def _noise(self, rows: Records) -> Floats:
        digests = []
        for index, position, node in zip(*(rows[name].tolist() for name in ("seat", "position", "node")), strict=True):
            request = self._batch.sequences[index].request
            generated = position - len(request.prompt)
            # A sample that only decides whether the model thinks is followed by another for the same position.
            if not generated and node == PLAIN and request.reasoning and request.snapshot:
                generated = -1
            key = b"%d %d %d" % (request.sampling.seed, request.choice, generated)
            digests.append(blake2b(key, digest_size=len(_NOISE_WEIGHTS)).digest())
        noise: Floats = np.frombuffer(b"".join(digests), np.uint8).reshape(len(rows), -1) @ _NOISE_WEIGHTS
        return noise

    def _biases(self, rows: Records) -> Biases:
        is_biased = self._batch.seats.records["is_biased"][rows["seat"]] | rows["goes_on"]
        chosen = np.flatnonzero(is_biased & rows["is_sampled"] & ~rows["is_forced"]).astype(np.int32)
        owners = zip(rows["seat"][chosen].tolist(), rows["goes_on"][chosen].tolist(), strict=True)
        tokens, offsets = zip(*(self._offsets_of(index, goes_on) for index, goes_on in owners), strict=True)
        return Biases(chosen.repeat([len(own) for own in tokens]), np.concatenate(tokens), np.concatenate(offsets))

    def _offsets_of(self, index: int, goes_on: bool) -> tuple[Ints, Floats]:
        """Return a seat's biases. If its reply `goes_on`, its stop tokens become a last resort."""
        sequence = self._batch.sequences[index]
        known, sampling = self._offsets.setdefault(sequence, {}), sequence.request.sampling
        if goes_on not in known:
            offsets = {**sampling.logit_bias, **dict.fromkeys(sampling.stop_tokens if goes_on else (), _LAST_RESORT)}
            known[goes_on] = np.array([*offsets], np.int32), np.array([*offsets.values()], np.float32)
        return known[goes_on]


@bare_kernel
def _follow_drafts(seats: Seats, table: Transitions, parts: Records, rows: Records, missing: Longs) -> int:
    """Mark the rows that are sampled, and give each its node. Lists those whose node is not loaded, and counts them."""
    count = 0
    for part in parts:
        seat, serves = seats.records[part.seat], False
        for number in range(part.first, part.end):
            row: Record = rows[number]
            row.is_sampled = seat.serial == part.serial and seat.length <= row.position <= seat.computed
            serves |= row.is_sampled and row.position == seat.length
        if serves:
            _follow_draft(seats, table, part, rows)
        elif seat.serial == part.serial:
            part.serial, seat.awaited = -1, 0
        for number in range(part.first, part.end):
            row = rows[number]
            row.is_sampled &= serves
            if row.is_sampled and row.node != PLAIN and not use_masks(table, row.node):
                missing[count], count = number, count + 1
    return count


@bare_kernel
def _follow_draft(seats: Seats, table: Transitions, part: Record, rows: Records) -> None:
    seat, tokens = seats.records[part.seat], seats.tokens[part.seat]
    position, node, is_lost = seat.decided, masking(table.nodes, seat, seat.node), False
    for number in range(part.first, part.end):
        row: Record = rows[number]
        while row.is_sampled and node != PLAIN and position < row.position and not is_lost:
            edge = find_edge(table.nodes, table.edges, node, tokens[position])
            is_lost = edge == NO_EDGE
            if not is_lost:
                position += 1 + table.edges[edge].forced
                node = masking(table.nodes, seat, table.edges[edge].target)
        row.is_forced = position > row.position
        row.is_sampled &= not is_lost and (seat.alternatives >= 0 or not row.is_forced)
        row.node = PLAIN if row.is_forced else node
        row.expected = tokens[row.position] if row.position < max(seat.computed, seat.decided) else -1
        if row.position <= seat.computed:
            seat.source = number if row.is_sampled and not row.is_forced and row.position == seat.computed else -1


@bare_kernel
def _fill_in(
    records: Records, table: Transitions, rows: Records, masks: Ints, settings: Floats
) -> tuple[int, bool, bool, bool]:
    """Fill in each row's masks and settings, but for its noise.

    Returns how many rows are masked, and whether any needs noise, penalties and biases.
    """
    masked, is_noisy, is_penalized, is_biased = 0, False, False, False
    for number, row in enumerate(rows):
        seat: Record = records[row.seat]
        row.is_sampled = row.is_sampled and (row.node == PLAIN or use_masks(table, row.node))
        row.alternatives = seat.alternatives if row.is_sampled else -1
        row.allowed = masks[number, 0] = masks[number, 1] = NO_MASK
        row.needs_wish = row.goes_on = False
        own = settings[number]
        own[_TEMPERATURE], own[_TOP_K], own[_TOP_P], own[_MIN_P], own[_NOISE] = 0, 0, 1, 0, 0
        if not row.is_sampled or row.is_forced:
            continue
        if seat.temperature:
            own[_TEMPERATURE], own[_TOP_K], own[_TOP_P], own[_MIN_P] = (
                seat.temperature,
                seat.top_k,
                seat.top_p,
                seat.min_p,
            )
        is_short = row.position - seat.prompt < seat.min_tokens
        # Before prose, a stop token of the request's own may be part of the structure.
        row.goes_on = is_short and (row.node == PLAIN or not seat.has_prose)
        if row.node != PLAIN:
            node = table.nodes[row.node]
            redirects = node.has_redirect and not (node.is_complete and is_short)  # A vote could end the reply.
            row.allowed, row.needs_wish = node.allowed, seat.reports_wishes and not (redirects and node.is_layout)
            masks[number, 0], masks[number, 1] = (node.widened, node.endings) if redirects else (node.allowed, NO_MASK)
            masked += 1
        is_noisy |= own[_TEMPERATURE] > 0
        is_penalized |= _is_penalized(seat)
        is_biased |= seat.is_biased or row.goes_on
    return masked, is_noisy, is_penalized, is_biased


@kernel()
def _penalties(seats: Seats, rows: Records) -> tuple[Ints, Ints, Ints, Floats]:
    """Return the fields of `Penalties` that follow its history."""
    records, width = seats.records, seats.tokens.shape[1]
    chosen, spans = np.empty(len(rows), np.int32), np.empty((len(rows), 3), np.int32)
    strengths, ends = np.empty((len(rows), 3), np.float32), np.zeros(len(records), np.int64)
    count = change_count = 0
    for number, row in enumerate(rows):
        seat: Record = records[row.seat]
        if row.is_sampled and not row.is_forced and _is_penalized(seat):
            start = row.seat * width
            chosen[count], ends[row.seat] = number, row.position
            spans[count, 0], spans[count, 1], spans[count, 2] = start, start + seat.prompt, start + row.position
            strengths[count, 0], strengths[count, 1] = seat.repetition_penalty, seat.presence_penalty
            strengths[count, 2], count = seat.frequency_penalty, count + 1
    for index, end in enumerate(ends):
        change_count += max(end - records[index].mirrored, 0)
    changed = np.empty(change_count, np.int32)
    for index, end in enumerate(ends):
        seat = records[index]
        for position in range(seat.mirrored, end):
            change_count -= 1
            changed[change_count] = index * width + position
        seat.mirrored = max(seat.mirrored, min(seat.decided, end))
    return changed, chosen[:count], spans[:count], strengths[:count]


@bare_kernel
def _is_penalized(seat: Record) -> bool:
    return bool(seat.repetition_penalty != 1 or seat.presence_penalty != 0 or seat.frequency_penalty != 0)
