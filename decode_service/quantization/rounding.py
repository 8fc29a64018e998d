"""Quantizes a weight as it is loaded, by rounding each entry to the nearest code."""

import torch
from torch import Tensor
from torch.nn import functional

from decode_service.quantization.weight import Code, QuantizedWeight

_INT8_GROUP = 128
_TINY = torch.finfo(torch.float32).tiny  # The scale of a group of zeros.


def to_fp8(weight: Tensor) -> QuantizedWeight:
    """Round to FP8 with one scale for each output, which is the form that a card multiplies fastest."""
    scales = (weight.abs().amax(-1, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max).clamp(min=_TINY)
    codes = (weight / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    return QuantizedWeight(Code.E4M3, codes, scales, torch.zeros_like(scales, dtype=torch.uint8), weight.shape[-1])


def to_int8(weight: Tensor) -> QuantizedWeight:
    """Round to 8-bit integers, with a scale for each group of inputs."""
    inputs = weight.shape[-1]
    groups = functional.pad(weight, (0, -inputs % _INT8_GROUP)).unflatten(-1, (-1, _INT8_GROUP))
    scales = (groups.abs().amax(-1).float() / 127).clamp(min=_TINY)
    codes = (groups / scales[..., None]).round_().add_(128).to(torch.uint8).flatten(-2)[..., :inputs]
    return QuantizedWeight(Code.UINT8, codes, scales, torch.full_like(scales, 128, dtype=torch.uint8), _INT8_GROUP)


ROUNDINGS = {"fp8": to_fp8, "int8": to_int8}  # By the value of --quantization.
