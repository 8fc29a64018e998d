"""Computes the attention of many queries over slots that they all read: a shared prefix, or one prompt's past.

Each query has a SIMD lane, so a key or value is read once for all of them, and no sum crosses lanes. The softmax is
online: it is kept as a running peak, total and weighted sum, for `attention` to go on from.

Take four decoding rows, with 4 query heads for each KV head. Rows 0 to 2 have the same first 100 slots and 5 of their
own, and row 3 has 50 of its own. `tiles` gives:

    first row   end   shared slots
    0           3     100            12 queries read these here, together. Each then reads its last 5 in `attention`
    3           4     0              Nothing is shared, so `attention` does all of it
"""

import numpy as np

from decode_service.kernels.cpu.simd import LANES, broadcast, exp, fma, load, maximum, soft_cap, splat, store
from guiderail_shared.jit import Floats, Ints, int64, kernel

QUERIES = 2 * LANES
STEP = 4  # Tokens are scored, and a head's values are summed, so many at a time.
_CHUNK = 64  # Tokens whose values stay in the level 1 cache.
_FEWEST_QUERIES, _FEWEST_TOKENS = QUERIES // 3, 16  # Below these, a query at a time is faster.


@kernel()
def tiles(context: Ints, starts: Ints, positions: Ints, group: int, across_requests: bool) -> Ints:
    """Cut the rows into tiles. Each is its first row, its end, and how many leading slots its rows read together."""
    found, first = [(0, 0, 0)][:0], 0
    while first < len(starts):
        end, common = first + 1, int64(positions[first] + 1)
        while end < len(starts) and (end + 1 - first) * group <= QUERIES:
            same = min(common, positions[end] + 1)
            if starts[end] != starts[end - 1]:
                same = common_length(context, starts[first], starts[end], same) if across_requests else 0
            if same * (end + 1 - first) < common * (end - first):
                break
            end, common = end + 1, same
        if not _FEWEST_QUERIES <= (end - first) * group <= QUERIES or common < _FEWEST_TOKENS:
            end, common = first + 1, 0
        found.append((first, end, common))
        first = end
    return np.array(found, np.int32)


@kernel()
def common_length(context: Ints, ours: int, theirs: int, most: int) -> int:
    """Count the leading slots that two contexts share, up to `most`. Once two have parted, they never meet again."""
    least = 0
    while least < most:
        middle = (least + most) // 2
        if context[ours + middle] == context[theirs + middle]:
            least = middle + 1
        else:
            most = middle
    return least


@kernel()
def attend(queries: Floats, keys: Floats, values: Floats, slots: Ints, cap: float, sums: Floats, stats: Floats) -> None:
    """Attend every lane's query to the same slots, and update `sums` and `stats`.

    `queries` and `sums` are `[head size, lane]`, and `stats` the peak and total of each lane. The head's size and the
    count of slots are multiples of `STEP`.
    """
    scores = np.empty((_CHUNK, QUERIES), np.float32)
    for start in range(0, len(slots), _CHUNK):
        chunk = slots[start : start + _CHUNK]
        _score(queries, keys, chunk, cap, scores)
        _accumulate(
            values,
            chunk,
            scores,
            _softmax(scores, len(chunk), stats, 0),
            _softmax(scores, len(chunk), stats, LANES),
            sums,
        )


@kernel(forceinline=True)
def _score(queries: Floats, keys: Floats, slots: Ints, cap: float, scores: Floats) -> None:
    """Write every lane's dot product with the keys at `slots` into `scores`, which is `[token, lane]`."""
    width = keys.shape[1]
    for token in range(0, len(slots), STEP):
        a, b, c, d = slots[token] * width, slots[token + 1] * width, slots[token + 2] * width, slots[token + 3] * width
        a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(0)
        for index in range(len(queries)):
            low, high = load(queries, index * QUERIES), load(queries, index * QUERIES + LANES)
            ka, kb = broadcast(keys, a + index), broadcast(keys, b + index)
            kc, kd = broadcast(keys, c + index), broadcast(keys, d + index)
            a0, a1, b0, b1 = fma(ka, low, a0), fma(ka, high, a1), fma(kb, low, b0), fma(kb, high, b1)
            c0, c1, d0, d1 = fma(kc, low, c0), fma(kc, high, c1), fma(kd, low, d0), fma(kd, high, d1)
        for part, vector in enumerate((a0, a1, b0, b1, c0, c1, d0, d1)):
            store(scores, token * QUERIES + part * LANES, soft_cap(vector, cap))


@kernel(forceinline=True)
def _softmax(scores: Floats, count: int, stats: Floats, lane: int) -> Floats:
    """Turn one vector of lanes' scores into weights. Return the factor by which their earlier weights shrink."""
    before = peak = load(stats, lane)
    for token in range(count):
        peak = maximum(peak, load(scores, token * QUERIES + lane))
    shrink: Floats = exp(before - peak)
    running = load(stats, QUERIES + lane) * shrink
    for token in range(count):
        weight = exp(load(scores, token * QUERIES + lane) - peak)
        store(scores, token * QUERIES + lane, weight)
        running = running + weight
    store(stats, lane, peak)
    store(stats, QUERIES + lane, running)
    return shrink


@kernel(forceinline=True)
def _accumulate(
    values: Floats, slots: Ints, weights: Floats, shrink_low: Floats, shrink_high: Floats, sums: Floats
) -> None:
    """Scale each lane's `sums` by its shrink factor, and add the weighted values at `slots`."""
    width = values.shape[1]
    for index in range(0, len(sums), STEP):
        a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = splat(0)
        for token in range(len(slots)):
            at = slots[token] * width + index
            low, high = load(weights, token * QUERIES), load(weights, token * QUERIES + LANES)
            va, vb = broadcast(values, at), broadcast(values, at + 1)
            vc, vd = broadcast(values, at + 2), broadcast(values, at + 3)
            a0, a1, b0, b1 = fma(va, low, a0), fma(va, high, a1), fma(vb, low, b0), fma(vb, high, b1)
            c0, c1, d0, d1 = fma(vc, low, c0), fma(vc, high, c1), fma(vd, low, d0), fma(vd, high, d1)
        for part, vector in enumerate((a0, a1, b0, b1, c0, c1, d0, d1)):
            at = index * QUERIES + part * LANES
            store(sums, at, fma(load(sums, at), shrink_high if part & 1 else shrink_low, vector))
