"""Runs the convolution and the gated delta rule of recurrent layers. `Kernels` says what they compute.

A program owns some channels, or some columns of one head's matrix, for the whole of one scan. So a state can be
overwritten in place, and a rejected draft costs no copy. The delta rule takes a token at a time, in a prompt too.
"""

import triton
import triton.language as tl
from torch import Tensor

from decode_service.batch import RING, Scan
from decode_service.kernels.interface import L2_EPSILON, DeltaRule, Scans

_RING, _FIELDS, _L2_EPSILON = tl.constexpr(RING), tl.constexpr(len(Scan._fields)), tl.constexpr(L2_EPSILON)
_CHANNELS, _TOKENS, _COLUMNS = 128, tl.constexpr(8), 32  # For one program, at a time.


def convolve(x: Tensor, weight: Tensor, tails: Tensor, rings: Tensor, scans: Scans) -> Tensor:
    (rows, channels), taps = x.shape, len(weight)
    out, sizes = x.new_empty(rows + scans.replayed, channels), (channels, taps, triton.next_power_of_2(taps), _CHANNELS)
    grid = len(scans.table), triton.cdiv(channels, _CHANNELS)
    _convolve[grid](x, weight, tails, rings, scans.table, scans.saves, out, rows, *sizes)
    return out


def delta_rule(x: Tensor, rule: DeltaRule, matrices: Tensor, scans: Scans) -> Tensor:
    (_, heads, key, value), rows = matrices.shape, len(scans.saves)
    out, sizes = (
        x.new_empty(rows, heads, value),
        (rule.key_heads, heads, key, value, triton.next_power_of_2(key), _COLUMNS),
    )
    grid = len(scans.table), heads, triton.cdiv(value, _COLUMNS)
    _delta_rule[grid](x, rule.rates, rule.biases, matrices, scans.table, scans.saves, out, rows, *sizes, num_warps=2)
    return out


@triton.jit
def _field(table: tl.tensor, index: tl.constexpr) -> tl.tensor:
    """Load a field of this program's `Scan`."""
    return tl.load(table + tl.program_id(0) * _FIELDS + index).to(tl.int64)


@triton.jit
def _inputs(
    at: tl.tensor,
    inside: tl.tensor,
    x: tl.tensor,
    tail: tl.tensor,
    ring: tl.tensor,
    replayed: tl.tensor,
    position: tl.tensor,
    has_source: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Load a scan's inputs by their number. Negative ones are in its source state, whose `tail` ends there."""
    before = tl.load(tail + at * CHANNELS, inside & (at < 0) & has_source, 0)
    waiting = tl.load(ring + (position + at) % _RING * CHANNELS, inside & (at >= 0) & (at < replayed), 0)
    new = tl.load(x + (at - replayed) * CHANNELS, inside & (at >= replayed), 0)
    return tl.where(at < 0, before, tl.where(at < replayed, waiting, new))


@triton.jit(do_not_specialize=["all_rows"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    tails: tl.tensor,
    rings: tl.tensor,
    table: tl.tensor,
    saves: tl.tensor,
    out: tl.tensor,
    all_rows: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, rows, replayed, replayed_at = _field(table, 0), _field(table, 1), _field(table, 2), _field(table, 3)
    final, source, target, position = _field(table, 4), _field(table, 5), _field(table, 6), _field(table, 8)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    is_own, total, is_kept = channels < CHANNELS, replayed + rows, (rows > 0) & (target >= 0)
    x, tails = x + first * CHANNELS + channels, tails + channels
    tail, ring = tails + (source + 1) * (TAPS - 1) * CHANNELS, rings + _field(table, 7) * _RING * CHANNELS + channels
    for start in range(0, total, _TOKENS):
        at = start + tl.arange(0, _TOKENS)[:, None]
        inside, row = is_own & (at < total), first + at - replayed
        saved = tl.load(saves + row, (at >= replayed) & (at < total), -1).to(tl.int64)
        sums = tl.zeros((_TOKENS, BLOCK), tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _inputs(at + tap + 1 - TAPS, inside, x, tail, ring, replayed, position, source >= 0, CHANNELS)
            sums += inputs.to(tl.float32) * tl.load(weight + tap * CHANNELS + channels, is_own, 0)
            if tap > 0:
                tl.store(tails + (saved * (TAPS - 1) + tap - 1) * CHANNELS, inputs, inside & (saved >= 0))
        tl.store(out + tl.where(at < replayed, all_rows + replayed_at + at, row) * CHANNELS + channels, sums, inside)

    taps = tl.arange(0, TAP_BLOCK)[:, None]
    in_tail = is_own & (taps < TAPS - 1) & is_kept
    latest = _inputs(final + taps + 1 - TAPS, in_tail, x, tail, ring, replayed, position, source >= 0, CHANNELS)
    tl.debug_barrier()  # What follows overwrites what other threads have been reading.
    tl.store(tails + (target * (TAPS - 1) + taps) * CHANNELS, latest, in_tail)
    for start in range(tl.maximum(final, replayed), total, _TOKENS):
        at = start + tl.arange(0, _TOKENS)[:, None]
        inside = is_own & (at < total) & is_kept
        tl.store(ring + (position + at) % _RING * CHANNELS, tl.load(x + (at - replayed) * CHANNELS, inside), inside)


@triton.jit
def _silu(places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = tl.load(places, inside, 0).to(tl.float32)
    return x * tl.sigmoid(x)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + _L2_EPSILON)


@triton.jit(do_not_specialize=["all_rows"])
def _delta_rule(
    x: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    matrices: tl.tensor,
    table: tl.tensor,
    saves: tl.tensor,
    out: tl.tensor,
    all_rows: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, rows, replayed, replayed_at = _field(table, 0), _field(table, 1), _field(table, 2), _field(table, 3)
    final, source, target = _field(table, 4), _field(table, 5), _field(table, 6)
    head, keys, columns = tl.program_id(1), tl.arange(0, KEY_BLOCK), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    is_key, is_column = keys < KEY, columns < VALUE
    inside, size = is_key[:, None] & is_column[None, :] & (rows > 0), HEADS * KEY * VALUE
    matrices += (head * KEY + keys[:, None]) * VALUE + columns[None, :]
    matrix = tl.load(matrices + source * size, inside & (source >= 0), 0)
    tl.store(matrices + target * size, matrix, inside & (target >= 0) & (final == 0) & (target != source))
    rate, bias, key_head = tl.load(rates + head), tl.load(biases + head), head // (HEADS // KEY_HEADS)
    gates = 2 * KEY_HEADS * KEY + HEADS * VALUE  # Where they start in an input.
    for at in range(0, replayed + rows):
        row = first + at - replayed
        own = x + tl.where(at < replayed, all_rows + replayed_at + at, row) * (gates + 2 * HEADS)
        k = _unit(_silu(own + (KEY_HEADS + key_head) * KEY + keys, is_key))[:, None]
        v = _silu(own + 2 * KEY_HEADS * KEY + head * VALUE + columns, is_column)
        b, a = tl.load(own + gates + head).to(tl.float32), tl.load(own + gates + HEADS + head).to(tl.float32) + bias
        matrix *= tl.exp(-rate * (tl.maximum(a, 0) + tl.log(1 + tl.exp(-tl.abs(a)))))
        matrix += k * (tl.sigmoid(b) * (v - tl.sum(k * matrix, 0)))[None, :]
        if at >= replayed:
            q = _unit(_silu(own + key_head * KEY + keys, is_key))[:, None] * KEY**-0.5
            tl.store(out + (row * HEADS + head) * VALUE + columns, tl.sum(q * matrix, 0), is_column)
            saved = tl.load(saves + row).to(tl.int64)
            if saved >= 0:
                tl.store(matrices + saved * size, matrix, inside)
        if at + 1 == final:
            tl.store(matrices + target * size, matrix, inside & (target >= 0))
