"""Multiplies by 4-bit integers with humming-kernels, which compiles a kernel for each shape as it is first used."""

import torch
from torch import Tensor

from decode_service.quantization.weight import Code, QuantizedWeight

_MIDDLE = 8


class HummingProduct:
    """Holds a weight as a layer of that library."""

    name = "humming-kernels"

    @staticmethod
    def takes(weight: QuantizedWeight, capability: int) -> bool:
        outputs, inputs = weight.shape
        is_aligned = not (outputs % 64 or inputs % weight.group or weight.group % 32)
        return weight.code is Code.UINT4 and is_aligned and capability >= 75

    def __init__(self, weight: QuantizedWeight, device: torch.device, dtype: torch.dtype) -> None:
        from humming.layer import HummingLayer

        (outputs, inputs), tensors = weight.shape, tensors_of(weight, dtype)
        settings = settings_of(weight, tensors)
        self._layer = HummingLayer(shape_n=outputs, shape_k=inputs, weight_config=settings, torch_dtype=dtype).to(
            device
        )
        self._layer.load_from_tensors(tensors)
        self._layer.transform()

    def __call__(self, x: Tensor) -> Tensor:
        out: Tensor = self._layer(x)
        return out


def tensors_of(weight: QuantizedWeight, dtype: torch.dtype) -> dict[str, Tensor]:
    """Lay a weight out for the library: words of codes along the inputs, and of zero points along the outputs."""
    tensors = {"weight": weight.packed_bytes().contiguous().view(torch.int32), "weight_scale": weight.scales.to(dtype)}
    if (weight.zeros != _MIDDLE).any():
        pairs = weight.zeros[::2] | weight.zeros[1::2] << 4
        tensors["zero_point"] = pairs.T.clone(memory_format=torch.contiguous_format).view(torch.int32).T
    return tensors


def settings_of(weight: QuantizedWeight, tensors: dict[str, Tensor]) -> dict[str, object]:
    """Describe those tensors to the library. A group of 0 stands for all inputs."""
    return {"dtype": "uint4", "group_size": weight.group % weight.shape[1], "has_zero_point": "zero_point" in tensors}
