"""Picks a card's product for each quantized weight: a library's where one takes it, and else the Triton kernel.

The first weight of each format and shape is multiplied by random rows, and the result compared with torch's. A library
that fails this is passed over for such weights, with a warning.
"""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from decode_service.kernels.gpu.fp8 import ScaledProduct
from decode_service.kernels.gpu.grouped import GroupedProduct
from decode_service.kernels.gpu.int4 import HummingProduct
from decode_service.kernels.gpu.shapes import card_of
from decode_service.quantization.weight import QuantizedWeight
from guiderail_shared.runtime.errors import StartupError

Product = Callable[..., Tensor]

_LIBRARIES = ScaledProduct, HummingProduct
_ROWS = 1, 70  # Kernels differ for few rows and many.
_TOLERANCE = 0.06  # Of the result's norm. Rounding rows to FP8 takes about half of that.
_log = logging.getLogger(__name__)


class QuantizedProducts:
    """Makes products, and remembers which kind has passed for each form of weight."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._chosen: dict[object, Callable[[QuantizedWeight, torch.device, torch.dtype], Product]] = {}

    def make(self, weight: QuantizedWeight) -> Product:
        """Prepare a weight, or a stack of them."""
        form = weight.code, weight.shape, weight.group
        if form in self._chosen:
            return self._chosen[form](weight, self._device, self._dtype)
        is_plain = len(weight.shape) == 2 and self._dtype.itemsize == 2
        libraries = [one for one in _LIBRARIES if is_plain and one.takes(weight, card_of(self._device).capability)]
        for kind in (*libraries, GroupedProduct):
            try:
                product = kind(weight, self._device, self._dtype)
                self._check(product, weight)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Drivers and compilers raise many kinds.
                failure = (
                    f"{kind.name} failed the start-up check on {weight.code.name} {tuple(weight.shape)} ({error!r})"
                )
                if kind is GroupedProduct:
                    raise StartupError(f"{failure}; --kernels torch would serve it, slowly") from None
                _log.warning("%s; using %s, which is slower", failure, GroupedProduct.name)
            else:
                self._chosen[form] = kind
                break
        return product

    def _check(self, product: Product, weight: QuantizedWeight) -> None:
        """Compare a product with torch's. Of a stack, it is the last weight that gets the rows."""
        *stack, _, inputs = weight.shape
        last = (
            replace(weight, codes=weight.codes[-1], scales=weight.scales[-1], zeros=weight.zeros[-1])
            if stack
            else weight
        )
        values, random = last.to(self._device).dequantize(), torch.Generator().manual_seed(0)
        for rows in _ROWS:
            x = torch.randn(rows, inputs, generator=random).to(self._device, self._dtype)
            ends = [torch.tensor([0] * (count - 1) + [rows], dtype=torch.int32, device=self._device) for count in stack]
            expected = x.float() @ values.T
            if not (product(x, *ends) - expected).norm() <= _TOLERANCE * expected.norm():
                raise ArithmeticError("its result is not torch's")
