"""Picks a rank's device and kernels, and joins it to the other ranks."""

import logging
from collections.abc import Callable
from typing import TypeVar

import numba
import torch
from torch import distributed

from decode_service.engine.messages import Hardware
from decode_service.execution.probes import check_kernels
from decode_service.kernels.cpu.backend import NumbaKernels
from decode_service.kernels.reference import TorchKernels
from decode_service.model.checkpoint import first_line
from decode_service.model.ranks import Ranks
from decode_service.model.sizes import Sizes
from shared.serving import StartupError

T = TypeVar("T")
_log = logging.getLogger(__name__)


def claim_device(hardware: Hardware, ranks: Ranks, rendezvous: str) -> torch.device:
    """The ranks meet through the file `rendezvous`."""
    # Torch counts physical cores and obeys OMP_NUM_THREADS. Starting Numba's pool would overwrite that count.
    threads = max(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS) // ranks.size, 1)
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)
    device = torch.device("cpu")
    if torch.cuda.is_available() and hardware.kernels != "numba":
        if ranks.size > torch.cuda.device_count():
            raise StartupError(f"--tp {ranks.size} needs as many GPUs, and there are {torch.cuda.device_count()}")
        torch.cuda.set_device(device := torch.device("cuda", ranks.rank))
    if ranks.size > 1:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, f"file://{rendezvous}", world_size=ranks.size, rank=ranks.rank)
    return device


def choose_kernels(
    hardware: Hardware, device: torch.device, ranks: Ranks, sizes: Sizes, vocabulary_size: int
) -> NumbaKernels | TorchKernels:
    if device.type == "cpu" and hardware.kernels in ("auto", "numba"):
        if hardware.dtype not in ("auto", "float32"):
            raise StartupError(f"--dtype {hardware.dtype} needs a GPU; the CPU's kernels compute in float32")
        return NumbaKernels()
    reference = TorchKernels(device, _dtype(hardware.dtype, device))
    if hardware.kernels != "torch":

        def triton_kernels() -> TorchKernels:
            from decode_service.kernels.gpu.backend import TritonKernels

            kernels = TritonKernels(device, reference.dtype)
            check_kernels(kernels, reference, ranks.share(sizes).of(sizes), vocabulary_size)
            return kernels

        return on_trial(triton_kernels, ranks, "the Triton kernels", "torch's, which are much slower") or reference
    return reference


def on_trial(attempt: Callable[[], T], ranks: Ranks, what: str, instead: str) -> T | None:
    """The result, unless the attempt fails on any rank."""
    result = None
    try:
        result = attempt()
    except StartupError:
        raise
    except Exception as error:  # Drivers and compilers raise many kinds.
        _log.warning("%s failed the start-up check (%s); using %s", what, first_line(error), instead)
    return result if ranks.least(result is not None) else None


def _dtype(name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        is_recent = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        name = "float32" if device.type == "cpu" else "bfloat16" if is_recent else "float16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype
