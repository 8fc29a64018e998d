"""Multiplies float32 rows by a weight matrix in one of several ways, and has the rule that picks one.

Each adds its terms in another order, and so rounds differently. The rule looks only at types and at the processor's
instructions, never at a clock, so that a restart changes no reply. `benchmarks.matrix_products` has the measurement
behind it.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from decode_service.kernels import reference
from decode_service.kernels.cpu import dot, quantized, simd, widening
from decode_service.kernels.cpu.huge_pages import Slabs
from decode_service.kernels.interface import GroupedMatMul, MatMul
from decode_service.quantization.weight import QuantizedWeight
from guiderail_shared.jit import Ints
from guiderail_shared.runtime.errors import StartupError

_slabs = Slabs()


class _PanelProduct:
    """Wraps a kernel that takes a `packed` weight and writes so many `columns`, of which the first `outputs` count."""

    def __init__(self, kernel: Callable[..., None], packed: Sequence[object], columns: int, outputs: int) -> None:
        self._kernel, self._packed, self._columns, self._outputs = kernel, packed, columns, outputs

    @classmethod
    def of(cls, kernel: Callable[..., None], panels: Ints, width: int, outputs: int) -> "_PanelProduct":
        """Wrap a kernel that writes `width` columns for each panel of one array."""
        return cls(kernel, [_slabs.copy(panels)], panels.shape[1] * width, outputs)

    def __call__(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """Multiply groups of rows that end there. A lone weight needs no `ends`."""
        out = torch.empty(x.shape[0], self._columns)
        groups = np.array([x.shape[0]], np.int32) if ends is None else ends.numpy()
        self._kernel(x.numpy(), groups, *self._packed, out.numpy(), torch.get_num_threads())
        return out if self._columns == self._outputs else out[:, : self._outputs].contiguous()


def _widening(weight: Tensor) -> _PanelProduct:
    """Keep a bfloat16 weight as it is, in half of the memory, and widen it as it is read."""
    if weight.dtype != torch.bfloat16:
        raise StartupError(f"--cpu-matmul widening needs weights in bfloat16, and this model has {weight.dtype}")
    return _PanelProduct.of(widening.multiply, widening.pack(_stack(weight)), widening.PANEL, weight.shape[-2])


def _dot(weight: Tensor) -> _PanelProduct:
    """Round the rows and the weight to bfloat16, and sum their dot products in float32."""
    return _PanelProduct.of(dot.multiply, dot.pack(_stack(weight)), dot.PANEL, weight.shape[-2])


def gated_dot(gate_up: Tensor) -> MatMul:
    """Multiply as `dot` does, and gate each sum at once, so that the gates and ups never go to memory."""
    return _PanelProduct.of(dot.multiply, dot.pack_gated(gate_up), simd.LANES, len(gate_up) // 2)


def unpacking(weight: QuantizedWeight) -> _PanelProduct:
    """Keep a weight or a stack of them quantized, and unpack it as it is read."""
    panels = quantized.pack(weight)
    panels = panels._replace(words=_slabs.copy(panels.words), scales=_slabs.copy(panels.scales))
    return _PanelProduct(quantized.multiply, panels, panels.words.shape[1] * quantized.PANEL, weight.shape[-2])


def grouped(weights: Tensor, dtype: torch.dtype, kind: str) -> GroupedMatMul:
    """Prepare a stack of weights. oneDNN has no grouped product, so `dot` or torch's stands in for it."""
    if dtype == torch.bfloat16:
        return _dot(weights)
    return _widening(weights) if kind == "widening" else reference.grouped_matmul(weights.float())


def _stack(weight: Tensor) -> Tensor:
    return weight if weight.ndim == 3 else weight[None]


def _onednn(weight: Tensor) -> MatMul:
    """Use oneDNN, with the weight put into its blocked layout once."""
    if not torch.backends.mkldnn.is_available():
        raise StartupError(f"--cpu-matmul onednn needs oneDNN, and torch {torch.__version__} is built without it")
    blocked = torch.ops.mkldnn._reorder_linear_weight(weight.float(), 32)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, blocked, None, "none", [], "")


def _onednn_in_bfloat16(weight: Tensor) -> MatMul:
    """Use oneDNN on bfloat16, which has Intel's AMX if the processor does. It rounds its results too."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        raise StartupError("--cpu-matmul onednn cannot multiply in bfloat16 with this processor and this torch")
    blocked = torch.ops.mkldnn._reorder_linear_weight(weight.bfloat16(), 32)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x.bfloat16(), blocked, None, "none", [], "").float()


def _torch(weight: Tensor) -> MatMul:
    """Use whichever BLAS torch is built with."""
    wide = weight.float()
    return lambda x: torch.nn.functional.linear(x, wide)


# By the precision that they multiply in, and their name.
MATMULS: dict[torch.dtype, dict[str, Callable[[Tensor], MatMul]]] = {
    torch.float32: {"widening": _widening, "onednn": _onednn, "torch": _torch},
    torch.bfloat16: {"dot": _dot, "onednn": _onednn_in_bfloat16},
}


def default_matmul(dtype: torch.dtype, weight_dtype: torch.dtype) -> str:
    """Name the fastest way to multiply in `dtype` that can take such a weight."""
    has_onednn = torch.backends.mkldnn.is_available()
    if dtype == torch.bfloat16:
        return "onednn" if has_onednn and "+amx-bf16" in simd.FEATURES else "dot"
    if weight_dtype == torch.bfloat16:
        return "widening"
    return "onednn" if has_onednn else "torch"
