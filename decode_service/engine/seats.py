"""Lays out the running sequences as arrays, for the kernels of a step. Each sequence keeps one row, its *seat*.

A seat's tokens are its prompt and its reply, and behind those a draft. One rule keeps the KV cache right: for each
position below `computed`, the slot in the page table holds the keys and values of the token at that position. So a
token that is decided in the place of another lowers `computed`, and nothing else has to be undone:

                tokens       length   computed
    scheduled   a b c X Y    3        5           X and Y are guesses
    sampled X   a b c X Y    4        5
    sampled z   a b c X z    5        4           The slot of Y is freed, and z is run in the next step
"""

from typing import NamedTuple

from decode_service.engine.arrays import Record, Records
from decode_service.engine.messages import KIND_BITS
from guiderail_shared.jit import Bits, Bytes, Ints, Longs, bare_kernel

PLAIN = -1  # In place of a grammar's node, where any token may come.


class Seat(NamedTuple):
    """The record of one seat. Lengths count tokens from the start of the prompt."""

    # What the request fixes.
    id: int
    serial: int  # Counts the sequences that have been seated. It is 0 in an empty seat.
    mode: int  # An index into `MODES`.
    salt: int  # A hash of the cache salt,
    grammar: int  # and one of that and the snapshot.
    prompt: int
    min_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    is_biased: bool
    alternatives: int  # How many of the likeliest tokens it reports. -1 asks for no log-probabilities.
    has_prose: bool
    reports_wishes: bool

    # How far it has come.
    reported: int
    length: int
    decided: int  # Beyond `length` only while tokens wait for their log-probabilities.
    computed: int = 0  # Those in a step under way included.
    held: int = 0  # Its slots in the page table. Any beyond `computed` are about to be freed.
    is_decoding: bool = False  # Whether its prompt has been scheduled to the end.
    cached_tokens: int = 0
    finish: int = 0  # An index into `FINISHES`.

    # What `ReplyState` lets a kernel do by itself.
    node: int = PLAIN  # After the decided tokens.
    limit: int = 0  # The length at which its budget is spent.
    routine_limit: int = 0  # The length at which the reply has to be asked.
    closes: bool = False
    kind: int = 0  # That of a token sampled under no mask.

    # Its rows in the step that is being scheduled, and the draft among them.
    start: int = 0
    end: int = 0
    drafted: int = 0
    draft_node: int = PLAIN
    chance: float = 0  # That the draft is right so far. At 0 it grows no further.

    # Its part in the steps under way.
    awaited: int = 0  # The number of the last step that samples for it, until that is settled.
    source: int = -1  # The wanted row there from which another step could run ahead.

    # How many of its tokens others have taken in.
    mirrored: int = 0  # The device, for penalties.
    indexed: int = 0  # The prompt lookup, which also keeps here its stretch of the table and the text's ending.
    index_start: int = 0
    index_size: int = 0
    earlier_bytes: int = 0
    later_bytes: int = 0


class Seats(NamedTuple):
    """All seats. The first index of each array is the seat's."""

    records: Records
    tokens: Ints
    kinds: Bytes  # Each token's origin and part, as `kind_of` packs them.
    page_table: Ints  # Each token's slot.
    synced: Longs  # How much of its row of the page table the device has. It outlasts a sequence, as the row does.
    stops: Bits  # The tokens at which plain text may end or change its part.


@bare_kernel
def decide(seats: Seats, index: int, token: int, kind: int) -> None:
    """Add a token to a seat's decided ones. If another was run in its place, all from there on is void."""
    seat: Record = seats.records[index]
    position = seat.decided
    if seats.tokens[index, position] != token:
        seats.tokens[index, position] = token
        seat.computed = min(seat.computed, position)
    seats.kinds[index, position] = kind
    seat.decided += 1


@bare_kernel
def code_at(seats: Seats, index: int, position: int) -> int:
    """Pack a token with its kind, as `OutputToken.code` does."""
    return int(seats.tokens[index, position]) << KIND_BITS | int(seats.kinds[index, position])
