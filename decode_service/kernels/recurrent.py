"""Implements the recurrent kernels in plain torch, a scan and a token at a time. `Kernels` says what they compute."""

import torch
from torch import Tensor
from torch.nn import functional

from decode_service.batch import NO_STATE, RING, Scan
from decode_service.kernels.interface import L2_EPSILON, DeltaRule, Scans


def convolve(x: Tensor, weight: Tensor, tails: Tensor, rings: Tensor, scans: Scans) -> Tensor:
    out, taps, saves = x.new_zeros(len(x) + scans.replayed, x.shape[1]), len(weight), scans.saves.tolist()
    for scan in _of(scans):
        cells, places = [(scan.position + at) % RING for at in range(scan.replayed + scan.rows)], _places(scan, len(x))
        tail = torch.zeros_like(tails[0]) if scan.source == NO_STATE else tails[scan.source]
        inputs = torch.cat([tail, rings[scan.ring, cells[: scan.replayed]], x[scan.first : scan.first + scan.rows]])
        out[places] = (inputs.float().unfold(0, taps, 1) * weight.T).sum(2).to(x.dtype)
        for taken, state in _writes(scan, saves):
            tails[state] = inputs[taken : taken + taps - 1]
        if scan.target != NO_STATE:
            rings[scan.ring, cells[scan.final :]] = inputs[taps - 1 + scan.final :]
    return out


def delta_rule(x: Tensor, rule: DeltaRule, matrices: Tensor, scans: Scans) -> Tensor:
    (_, heads, key, value), saves = matrices.shape, scans.saves.tolist()
    q, k, v, b, a = x.float().split([rule.key_heads * key] * 2 + [heads * value, heads, heads], 1)
    q, k = (
        functional.silu(one).unflatten(1, (-1, key)).repeat_interleave(heads // rule.key_heads, 1) for one in (q, k)
    )
    q, k = (one * torch.rsqrt(one.square().sum(2, keepdim=True) + L2_EPSILON) for one in (q, k))
    v, strengths = functional.silu(v).unflatten(1, (heads, value)), b.sigmoid()
    decays, out = torch.exp(-rule.rates * functional.softplus(a + rule.biases)), torch.zeros_like(v)
    for scan in _of(scans):
        matrix = torch.zeros_like(matrices[0]) if scan.source == NO_STATE else matrices[scan.source]
        writes = _writes(scan, saves)
        for taken, place in enumerate([None, *_places(scan, len(saves))]):
            if place is not None:
                matrix = matrix * decays[place, :, None, None]
                change = strengths[place, :, None, None] * (v[place, :, None] - k[place, :, None] @ matrix)
                matrix = matrix + k[place, :, :, None] * change
                out[place] = (q[place, :, None] @ matrix)[:, 0] * key**-0.5
            for state in (state for at, state in writes if at == taken):
                matrices[state] = matrix
    return out[: len(saves)].to(x.dtype)


def _of(scans: Scans) -> list[Scan[int]]:
    return [scan for fields in scans.table.tolist() if (scan := Scan(*fields)).rows]


def _places(scan: Scan[int], rows: int) -> list[int]:
    """List where the output of each of a scan's inputs is, in a pass of so many rows."""
    return [
        *range(rows + scan.replayed_at, rows + scan.replayed_at + scan.replayed),
        *range(scan.first, scan.first + scan.rows),
    ]


def _writes(scan: Scan[int], saves: list[int]) -> list[tuple[int, int]]:
    """List after how many of its inputs a scan writes a state, and which."""
    writes = [(scan.final, scan.target), *enumerate(saves[scan.first : scan.first + scan.rows], scan.replayed + 1)]
    return [(taken, state) for taken, state in writes if state != NO_STATE]
