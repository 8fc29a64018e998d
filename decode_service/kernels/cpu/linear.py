"""Multiplies rows by a weight matrix in float32, in one of three ways, and has the rule that picks one.

Each adds its terms in another order, and so rounds differently. The rule looks only at the weight's type, never at a
clock, so that a restart changes no reply. `benchmarks.matrix_products` has the measurement behind it.
"""

import torch
from torch import Tensor

from decode_service.kernels.cpu import widening
from decode_service.kernels.interface import MatMul
from guiderail_shared.runtime.errors import StartupError


def _widening(weight: Tensor) -> MatMul:
    """Keep a bfloat16 weight as it is, in half of the memory, and widen it as it is read."""
    if weight.dtype != torch.bfloat16:
        raise StartupError(f"--cpu-matmul widening needs weights in bfloat16, and this model has {weight.dtype}")
    outputs, panels = len(weight), widening.pack(weight)

    def multiply(x: Tensor) -> Tensor:
        out = torch.empty(len(x), len(panels) * widening.PANEL)
        widening.multiply(x.numpy(), panels, out.numpy(), torch.get_num_threads())
        return out if out.shape[1] == outputs else out[:, :outputs].contiguous()

    return multiply


def _onednn(weight: Tensor) -> MatMul:
    """Use oneDNN, with the weight put into its blocked layout once."""
    if not torch.backends.mkldnn.is_available():
        raise StartupError(f"--cpu-matmul onednn needs oneDNN, and torch {torch.__version__} is built without it")
    blocked = torch.ops.mkldnn._reorder_linear_weight(weight.float(), 32)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, blocked, None, "none", [], "")


def _torch(weight: Tensor) -> MatMul:
    """Use whichever BLAS torch is built with."""
    wide = weight.float()
    return lambda x: torch.nn.functional.linear(x, wide)


MATMULS = {"widening": _widening, "onednn": _onednn, "torch": _torch}


def default_matmul(dtype: torch.dtype) -> str:
    """Name the fastest way that can take a weight of this type."""
    if dtype == torch.bfloat16:
        return "widening"
    return "onednn" if torch.backends.mkldnn.is_available() else "torch"
