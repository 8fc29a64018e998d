"""Runs the convolution and the gated delta rule of recurrent layers. `Kernels` says what they compute.

A task owns some channels, or one head's matrix, for the whole of one scan, and works on a copy. So a state can be
overwritten in place, and no result depends on how a text was cut into passes.
"""

import numpy as np
from numba import prange

from decode_service.batch import NO_STATE, RING
from decode_service.kernels.cpu.simd import LANES, aligned, broadcast, fma, load, silu_times, splat, store, total
from decode_service.kernels.cpu.tasks import claim_task, split_tasks
from decode_service.kernels.interface import L2_EPSILON
from guiderail_shared.jit import Floats, Ints, inline_kernel, int64, kernel

_CHANNELS = 1_024  # For one task.


@kernel(parallel=True)
def convolve(
    x: Floats, weight: Floats, tails: Floats, rings: Floats, scans: Ints, saves: Ints, out: Floats, threads: int
) -> None:
    blocks = -(-x.shape[1] // _CHANNELS)
    runs = split_tasks(len(scans) * blocks, threads)
    for thread in prange(threads):
        task = claim_task(runs, int64(thread))
        while task >= 0:
            _convolve_block(x, weight, tails, rings, scans[task // blocks], saves, out, task % blocks * _CHANNELS)
            task = claim_task(runs, int64(thread))


@kernel(fastmath={"contract"})
def _convolve_block(
    x: Floats, weight: Floats, tails: Floats, rings: Floats, scan: Ints, saves: Ints, out: Floats, low: int
) -> None:
    """Convolve one scan's channels from `low` on. `window` has its latest inputs, by their number modulo the taps."""
    first, rows, replayed, replayed_at, final, source, target, ring, position = scan
    taps, high = len(weight), min(low + _CHANNELS, x.shape[1])
    window = np.zeros((taps, high - low), np.float32)
    for tap in range(1, taps if source != NO_STATE else 0):
        _copy(tails[source, tap - 1, low:high], window[tap])
    for at in range(-1, replayed + rows):
        row, saved = first + at - replayed, NO_STATE
        if at >= 0:
            cell = rings[ring, (position + at) % RING, low:high]
            _copy(cell if at < replayed else x[row, low:high], window[at % taps])
            if at >= replayed:
                saved = saves[row]
                if at >= final and target != NO_STATE:
                    _copy(window[at % taps], cell)
            sums = out[len(x) + replayed_at + at if at < replayed else row, low:high]
            for tap in range(taps):
                inputs, factors = window[(at + 1 + tap) % taps], weight[tap, low:high]
                for channel in range(len(sums)):
                    sums[channel] = inputs[channel] * factors[channel] + (sums[channel] if tap else np.float32(0))
        for state in (int64(saved), int64(target if at + 1 == final else NO_STATE)):
            for tap in range(1, taps if state != NO_STATE else 0):
                _copy(window[(at + 1 + tap) % taps], tails[state, tap - 1, low:high])


@kernel(parallel=True)
def delta_rule(
    x: Floats,
    key_heads: int,
    rates: Floats,
    biases: Floats,
    matrices: Floats,
    scans: Ints,
    saves: Ints,
    out: Floats,
    threads: int,
) -> None:
    runs = split_tasks(len(scans) * len(rates), threads)
    for thread in prange(threads):
        task = claim_task(runs, int64(thread))
        while task >= 0:
            scan, head = divmod(task, len(rates))
            _scan_head(x, key_heads, head, rates[head], biases[head], matrices, scans[scan], saves, out)
            task = claim_task(runs, int64(thread))


@kernel()
def _scan_head(
    x: Floats,
    key_heads: int,
    head: int,
    rate: float,
    bias: float,
    matrices: Floats,
    scan: Ints,
    saves: Ints,
    out: Floats,
) -> None:
    """Run one scan for one value head, in buffers that are padded with zeros to whole vectors."""
    first, rows, replayed, replayed_at, final, source, target, _, _ = scan
    _, heads, key, value = matrices.shape
    width, length = value + -value % LANES, key + -key % LANES
    matrix, (q, k) = aligned(key * width).reshape(key, width), np.zeros((2, length), np.float32)
    v, change, result = np.zeros((3, width), np.float32)
    for line in range(key):
        matrix[line, 0 if source == NO_STATE else value :] = 0
        if source != NO_STATE:
            _copy(matrices[source, head, line], matrix[line, :value])
    key_head, gates = head // (heads // key_heads), 2 * key_heads * key + heads * value
    for at in range(-1, replayed + rows):
        row, saved = first + at - replayed, NO_STATE
        if at >= 0:
            own = x[len(out) + replayed_at + at if at < replayed else row]
            q_scale = _activate(own, key_head * key, q[:key]) / np.sqrt(key)
            k_scale = _activate(own, (key_heads + key_head) * key, k[:key])
            _activate(own, 2 * key_heads * key + head * value, v[:value])
            decay = np.exp(-rate * np.logaddexp(0, own[gates + heads + head] + bias))
            _update(matrix, q, k, v, k_scale, decay, 1 / (1 + np.exp(-own[gates + head])), change, result)
            if at >= replayed:
                saved = saves[row]
                for column in range(value):
                    out[row, head, column] = result[column] * q_scale
        for state in (int64(saved), int64(target if at + 1 == final else NO_STATE)):
            for line in range(key if state != NO_STATE else 0):
                _copy(matrix[line, :value], matrices[state, head, line])


@inline_kernel
def _activate(x: Floats, start: int, out: Floats) -> float:
    """Write the SiLU of some inputs to a padded buffer. Returns the factor that would give them a length of 1."""
    _copy(x[start : start + len(out)], out)
    squares = splat(0)
    for index in range(0, len(out), LANES):
        activated = silu_times(load(out, index), splat(1))
        store(out, index, activated)
        squares = fma(activated, activated, squares)
    return float(1 / np.sqrt(total(squares) + L2_EPSILON))


@inline_kernel
def _update(
    matrix: Floats,
    q: Floats,
    k: Floats,
    v: Floats,
    k_scale: float,
    decay: float,
    strength: float,
    change: Floats,
    result: Floats,
) -> None:
    """Take one token into a matrix, and leave `q @ matrix` in `result`."""
    key, width = matrix.shape
    for column in range(width):
        change[column] = result[column] = 0
    for line in range(key):
        factor = broadcast(k, line)
        for column in range(0, width, LANES):
            store(change, column, fma(factor, load(matrix, line * width + column), load(change, column)))
    for column in range(width):
        change[column] = strength * k_scale * (v[column] - decay * k_scale * change[column])
    decays = splat(decay)
    for line in range(key):
        factor, query = broadcast(k, line), broadcast(q, line)
        for column in range(0, width, LANES):
            entries = fma(factor, load(change, column), decays * load(matrix, line * width + column))
            store(matrix, line * width + column, entries)
            store(result, column, fma(query, entries, load(result, column)))


@inline_kernel
def _copy(source: Floats, target: Floats) -> None:
    for index in range(len(source)):  # Numba's own assignment of slices is several times slower.
        target[index] = source[index]
