"""Each product by quantized weights, against their values worked out one by one."""

import logging
import math
from dataclasses import replace

import pytest
import torch

from decode_service.kernels.cpu import linear
from decode_service.kernels.gpu import grouped, int4
from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.kernels.gpu.fp8 import ScaledProduct
from decode_service.kernels.gpu.shapes import card_of
from decode_service.quantization.rounding import to_fp8, to_int8
from decode_service.quantization.weight import Code, QuantizedWeight
from guiderail_shared.runtime.errors import StartupError
from tests.support.devices import DEVICE, HALF
from tests.support.kernels import assert_close, normal

pytestmark = pytest.mark.usefixtures("poisoned")


def random_weight(code, *shape, group):
    codes, by_group = torch.randint(1 << code.bits, shape, dtype=torch.uint8), (*shape[:-1], -(-shape[-1] // group))
    codes[codes & 127 == 127] -= int(code is Code.E4M3)  # It is not a number.
    zeros = torch.randint(1 << code.bits if code.name.startswith("UINT") else 1, by_group, dtype=torch.uint8)
    return QuantizedWeight(code, codes, torch.randn(by_group) / 2**code.bits, zeros, group)


def value_of(code, number):
    if code.name.startswith("UINT"):
        return number
    fraction_bits, bias = (3, 7) if code is Code.E4M3 else (1, 1)
    sign, rest = divmod(number, 1 << code.bits - 1)
    exponent, fraction = divmod(rest, 1 << fraction_bits)
    return (-1) ** sign * math.ldexp((exponent > 0) + fraction / (1 << fraction_bits), max(exponent, 1) - bias)


def values_of(weight):
    table, groups = (
        torch.tensor([value_of(weight.code, n) for n in range(1 << weight.code.bits)]),
        torch.arange(weight.shape[-1]) // weight.group,
    )
    return (table[weight.codes.long()].float() - weight.zeros[..., groups]) * weight.scales[..., groups]


def grouped_product(x, weight, ends):
    return torch.cat(
        [
            rows.float() @ own.T
            for rows, own in zip(x.tensor_split(ends[:-1]), values_of(weight).to(x.dtype).float(), strict=True)
        ]
    )


@pytest.mark.parametrize("code", Code, ids=lambda code: code.name)
@pytest.mark.parametrize(("outputs", "inputs", "group"), [(5, 7, 3), (33, 77, 32), (70, 600, 600), (16, 700, 300)])
def test_the_cpus_product(code, outputs, inputs, group):
    weight = random_weight(code, 3, outputs, inputs, group=group)
    torch.testing.assert_close(weight.dequantize(), values_of(weight))
    product = linear.unpacking(weight)
    for ends in ([0, 1, 1], [7, 7, 210]):
        x = torch.randn(ends[-1], inputs)
        expected = grouped_product(x, weight, ends)
        out = product(x, torch.tensor(ends, dtype=torch.int32))
        torch.testing.assert_close(out, expected, rtol=0, atol=1e-4 * expected.abs().max())


def test_the_cpus_integers_do_not_overflow_and_zeros_give_zeros():
    codes, scales = torch.full([1, 4096], 255, dtype=torch.uint8), torch.ones(1, 1)
    product = linear.unpacking(QuantizedWeight(Code.UINT8, codes, scales, torch.zeros(1, 1, dtype=torch.uint8), 4096))
    x = torch.tensor([[1e-9], [-1.0], [0.0], [1e20]])
    torch.testing.assert_close(product(x.repeat(1, 4096)), x * 255 * 4096, rtol=1e-5, atol=0)


def test_a_row_on_the_cpu_does_not_depend_on_its_batch():
    product, x = linear.unpacking(random_weight(Code.UINT4, 70, 130, group=32)), torch.randn(200, 130)
    assert torch.equal(product(x), torch.cat([product(row[None]) for row in x]))


@pytest.mark.parametrize(("rounding", "most"), [(to_int8, 0.01), (to_fp8, 0.04)])
def test_rounding_keeps_a_weight_close_and_a_row_of_zeros_exact(rounding, most):
    weight = (torch.randn(2, 9, 200) * torch.logspace(-6, 3, 9)[:, None]).bfloat16()
    weight[:, 0] = 0
    assert ((values_of(rounding(weight)) - weight).norm(dim=2) <= most * weight.float().norm(dim=2)).all()


@pytest.mark.parametrize("code", Code, ids=lambda code: code.name)
@pytest.mark.parametrize(("inputs", "group"), [(77, 5), (96, 32), (100, 100)])
def test_the_triton_product(pair, code, inputs, group):
    weight, x, ends = random_weight(code, 3, 70, inputs, group=group), normal(pair[0], 20, inputs), [2, 2, 20]
    out = grouped.GroupedProduct(weight, DEVICE, x.dtype)(x, torch.tensor(ends, dtype=torch.int32, device=DEVICE))
    assert_close(out, grouped_product(x.cpu(), weight, ends).to(out))


@pytest.mark.skipif(card_of(DEVICE).capability < 89, reason="this card has no FP8")
def test_fp8_by_output_goes_to_torchs_product():
    weight, x = to_fp8(torch.randn(48, 80)), (torch.randn(5, 80) * torch.logspace(-3, 2, 5)[:, None]).to(DEVICE, HALF)
    product, expected = TritonKernels(DEVICE, HALF).matmul(weight), x.float().cpu() @ values_of(weight).T
    assert isinstance(product, ScaledProduct)
    assert ((product(x).cpu() - expected).norm(dim=1) < 0.06 * expected.norm(dim=1)).all()


def test_a_library_that_fails_its_check_is_tried_once_and_passed_over(monkeypatch, caplog):
    monkeypatch.setattr(int4.HummingProduct, "__init__", lambda *_: None)
    monkeypatch.setattr(int4.HummingProduct, "__call__", lambda _, x: x)
    kernels, weight = TritonKernels(DEVICE, HALF), random_weight(Code.UINT4, 64, 64, group=32)
    with caplog.at_level(logging.WARNING):
        assert all(isinstance(kernels.matmul(weight), grouped.GroupedProduct) for _ in range(2))
    assert len(caplog.messages) == 1 and "humming-kernels failed the start-up check on UINT4 (64, 64)" in caplog.text
    monkeypatch.setattr(grouped.GroupedProduct, "__call__", lambda _, x: x)
    with pytest.raises(StartupError, match=r"Triton product failed .* --kernels torch"):
        kernels.matmul(replace(weight, code=Code.E2M1))


def test_humming_is_given_the_tensors_that_it_declares():
    schemas = pytest.importorskip("humming.schema.humming")
    unpack = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers").unpack_from_int32
    weight = random_weight(Code.UINT4, 16, 128, group=32)
    tensors = int4.tensors_of(weight, torch.float16)
    schema = schemas.HummingWeightSchema.from_config({"quant_method": "humming", **int4.settings_of(weight, tensors)})
    declared = schema.get_tensors_attrs(16, 128, torch.float16)
    assert {name: (one["shape"], one["dtype"]) for name, one in declared.items()} == {
        name: (one.shape, one.dtype) for name, one in tensors.items()
    }
    # Its layout is compressed-tensors', which it loads unchanged.
    assert torch.equal(unpack(tensors["weight"], 4, weight.shape) + 8, weight.codes.char())
    assert torch.equal(unpack(tensors["zero_point"], 4, weight.zeros.shape, packed_dim=0) + 8, weight.zeros.char())
