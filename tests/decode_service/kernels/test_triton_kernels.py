"""The row-by-row kernels against torch, and the check that all must pass at start-up."""

import pytest
import torch

from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.kernels.gpu import attention, grouped, penalties, prompt_attention, sampling
from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.kernels.gpu.shapes import card_of
from decode_service.kernels.interface import Activation
from decode_service.kernels.reference import TorchKernels
from decode_service.runner.probes import check_kernels
from tests.support.devices import DEVICE, HALF
from tests.support.kernels import assert_close, normal

pytestmark = pytest.mark.usefixtures("poisoned")
SIZES = ModelDimensions(1, 48, 100, 4, 2, 12, 1e-5, expert_inner=20, taps=4, state=(12, 40))


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (5, 100), (3, 2500)])
def test_triton_norm_and_activation(pair, rows, width):
    update, residual, weight = normal(pair[0], rows, width), normal(pair[0], rows, width), normal(pair[0], width)
    ours, theirs = ((update.clone(), residual.clone()) for _ in pair)
    for kernels, tensors in zip(pair, (ours, theirs), strict=True):
        kernels.add_and_normalize(*tensors, weight, 0.01)
    assert_close(torch.cat(ours), torch.cat(theirs))
    gate_up = 3 * normal(pair[0], rows, 2 * width)
    for activation in Activation:
        assert_close(*(kernels.act_and_mul(gate_up, activation) for kernels in pair))


@pytest.mark.parametrize("ends", [[1], [0, 0, 3], [16, 16, 17, 40, 40], [0, 130, 131]])
def test_triton_multiplies_each_group_by_its_own_weight(pair, ends):
    weights, x = normal(pair[0], len(ends), 70, 77) / 8, normal(pair[0], ends[-1], 77)
    expected = torch.cat([rows @ weight.T for rows, weight in zip(x.tensor_split(ends[:-1]), weights, strict=True)])
    for kernels in pair:
        assert_close(kernels.grouped_matmul(weights)(x, torch.tensor(ends, dtype=torch.int32, device=DEVICE)), expected)


@pytest.mark.parametrize(("heads", "kv_heads", "size", "pairs"), [(1, 1, 2, 1), (9, 3, 80, 40), (8, 2, 128, 48)])
def test_triton_rope_writes_its_slots_and_no_others(pair, heads, kv_heads, size, pairs):
    qkv, angles = normal(pair[0], 7, heads + 2 * kv_heads, size), torch.randn(7, pairs).to(DEVICE)
    slots = torch.tensor([9, 0, 4, 19, 5, -1, -1], dtype=torch.int32, device=DEVICE)
    results = []
    for kernels, rows in zip(pair, (7, 5), strict=True):
        pool = qkv.new_empty(2, kv_heads, 20, size)
        queries = kernels.rotate_and_store(qkv[:rows], angles[:rows].cos(), angles[:rows].sin(), slots[:rows], *pool)
        results.append(torch.cat([queries[:5].flatten(), pool.flatten()]))
    assert_close(*results)
    assert pool.isnan().all(3).all(1).all(0).sum() == 15


def test_triton_kernels_pass_the_start_up_check(pair):
    check_kernels(*pair, SIZES, 300)
    assert pair[0].name != pair[1].name


@pytest.mark.skipif(card_of(DEVICE).capability < 89, reason="this card has no FP8")
def test_triton_keeps_keys_and_values_in_fp8_and_clamps_what_would_not_fit():
    pair = [kind(DEVICE, HALF, torch.float8_e4m3fn) for kind in (TritonKernels, TorchKernels)]
    check_kernels(*pair, SIZES, 300)
    qkv = torch.tensor([[[1, 1], [9000, -0.25], [-9000, 3]]], dtype=HALF, device=DEVICE)
    angles, slots = torch.zeros(1, 1, device=DEVICE), torch.zeros(1, dtype=torch.int32, device=DEVICE)
    for kernels in pair:
        pool = qkv.new_empty(2, 1, 1, 2, dtype=torch.float8_e4m3fn)
        kernels.rotate_and_store(qkv, angles.cos(), angles.sin(), slots, *pool)
        assert pool.float().flatten().tolist() == [448, -0.25, -448, 3]


class Skipping:
    """Launches a kernel unless its arguments meet a condition."""

    def __init__(self, kernel, condition):
        self.kernel, self.condition = kernel, condition

    def __getitem__(self, grid):
        return lambda *given, **options: self.condition(*given, **options) or self.kernel[grid](*given, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "name", "condition", "message"),
    [
        (prompt_attention, "_attend_tile", lambda *_, **__: True, "attention is off"),
        (attention, "_attend", lambda *_, num_stages, **__: num_stages == 2, "attention is off"),
        (attention, "_attend", lambda *_, num_stages, **__: num_stages == 3, "attention is off"),
        (grouped, "_multiply_groups", lambda *given, **_: given[-1] == 16, "experts' product is off"),
        (grouped, "_multiply_groups", lambda *given, **_: given[-1] == 64, "experts' product is off"),
        (penalties, "_penalize", lambda *_, **__: True, "penalizing is off"),
        (sampling, "_choose", lambda logits, *_, **__: logits.itemsize == 2, "sampling"),
        (sampling, "_choose", lambda logits, *_, **__: logits.itemsize == 4, "sampling"),
    ],
    ids=["tiles", "narrow tasks", "wide tasks", "few rows", "many rows", "penalties", "16-bit logits", "32-bit logits"],
)
@pytest.mark.parametrize("pair", ["half"], indirect=True)
def test_the_start_up_check_misses_no_launch(pair, module, name, condition, message, monkeypatch):
    monkeypatch.setattr(module, name, Skipping(getattr(module, name), condition))
    with pytest.raises(ArithmeticError, match=message):
        check_kernels(*pair, SIZES, 300)
