"""The CPU's matrix products against torch's in float64."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from decode_service.kernels.cpu import linear
from decode_service.kernels.cpu.huge_pages import Slabs

WIDE, NARROW = linear.MATMULS[torch.float32], linear.MATMULS[torch.bfloat16]


def ragged_shapes():
    torch.manual_seed(0)
    for outputs, inputs in (1, 1), (33, 7), (96, 64), (70, 130):
        weight = torch.randn(outputs, inputs).bfloat16()
        for rows in (*range(15), 97, 200):
            yield torch.randn(rows, inputs), weight


def product(x, weight):
    return (x.double() @ weight.double().T).float()


@pytest.mark.parametrize("kind", WIDE)
def test_products_in_float32(kind):
    for x, weight in ragged_shapes():
        torch.testing.assert_close(WIDE[kind](weight)(x), product(x, weight), rtol=0, atol=1e-4)


def test_dot_rounds_its_rows_and_nothing_else():
    for x, weight in ragged_shapes():
        torch.testing.assert_close(NARROW["dot"](weight)(x), product(x.bfloat16(), weight), rtol=0, atol=1e-4)


def test_the_gated_dot_gives_silu_of_the_gate_times_the_up():
    for x, gate in ragged_shapes():
        up = torch.randn_like(gate)
        expected = torch.nn.functional.silu(product(x.bfloat16(), gate)) * product(x.bfloat16(), up)
        torch.testing.assert_close(linear.gated_dot(torch.cat([gate, up]))(x), expected, rtol=1e-5, atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.float32, "widening"), (torch.float32, "torch"), (torch.bfloat16, "dot")]
)
@pytest.mark.parametrize("ends", [[1], [0, 0, 3], [7, 7, 8, 40, 40], [0, 200, 297]])
def test_each_group_of_rows_is_multiplied_by_its_own_weight(dtype, kind, ends):
    weights, x = torch.randn(len(ends), 33, 7).bfloat16(), torch.randn(ends[-1], 7).to(dtype).float()
    expected = torch.cat([*map(product, x.tensor_split(ends[:-1]), weights)])
    out = linear.grouped(weights, dtype, kind)(x, torch.tensor(ends, dtype=torch.int32))
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-4)


@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bfloat16 here")
def test_onednn_in_bfloat16_rounds_its_results_too():
    for x, weight in ragged_shapes():
        torch.testing.assert_close(NARROW["onednn"](weight)(x), product(x.bfloat16(), weight), rtol=2**-7, atol=1e-4)


def test_dot_rounds_ties_to_even_and_keeps_what_is_not_finite():
    x = torch.tensor([[1 + 2**-8], [1 + 3 * 2**-8], [-1 - 2**-8 - 2**-20], [torch.inf], [torch.nan]])
    out = NARROW["dot"](torch.ones(1, 1))(x)
    torch.testing.assert_close(out, x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


def test_a_row_of_dot_does_not_depend_on_its_batch():
    multiply, x = NARROW["dot"](torch.randn(70, 130)), torch.randn(200, 130)
    assert torch.equal(multiply(x), torch.cat([multiply(row[None]) for row in x]))


def test_arrays_in_slabs_are_aligned_and_apart(monkeypatch):
    monkeypatch.setattr("decode_service.kernels.cpu.huge_pages._SLAB_WORDS", 100)
    slabs, arrays = Slabs(), [np.full((size, 3), size, np.int32) for size in (1, 5, 20, 7, 90, 2, 33)]
    for copy, array in zip([*map(slabs.copy, arrays)], arrays, strict=True):
        assert np.array_equal(copy, array) and copy.ctypes.data % 64 == 0


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests emulate here already")
@pytest.mark.parametrize("features", ["+avx2,+fma", "+avx512f,+avx512bw"])
def test_the_kernels_are_right_without_bfloat16_instructions(features, tmp_path):
    processor = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    files = __file__, Path(__file__).with_name("test_attention.py")
    command = [sys.executable, "-m", "pytest", "-m", "not slow", "-k", "dot or bfloat16", *files]
    result = subprocess.run(command, env=os.environ | processor, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
