"""Picks a rank's device and kernels, and joins it to the other ranks."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import numba
import torch
from torch import distributed

from decode_service.checkpoint.checkpoint import first_line
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.config import HardwareConfig
from decode_service.kernels.cpu.backend import NumbaKernels
from decode_service.kernels.cpu.bfloat16 import IS_NATIVE
from decode_service.kernels.reference import TorchKernels
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.runner.probes import check_kernels
from decode_service.startup.flag_checks import overflows_float16, uses_numba
from guiderail_shared.runtime.errors import StartupError

T = TypeVar("T")
_log = logging.getLogger(__name__)


def claim_device(hardware: HardwareConfig, tp_group: TensorParallelGroup, rendezvous: str) -> torch.device:
    """Pick this rank's device and threads, and meet the other ranks through the file `rendezvous`."""
    # Torch counts physical cores and obeys OMP_NUM_THREADS. Starting Numba's pool would overwrite that count.
    threads = max(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS) // tp_group.size, 1)
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)
    device = torch.device("cpu")
    if torch.cuda.is_available() and hardware.kernels != "numba":
        if tp_group.size > torch.cuda.device_count():
            raise StartupError(f"--tp {tp_group.size} needs as many GPUs, and there are {torch.cuda.device_count()}")
        torch.cuda.set_device(device := torch.device("cuda", tp_group.rank))
    if tp_group.size > 1:
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, f"file://{rendezvous}", world_size=tp_group.size, rank=tp_group.rank)
    return device


def choose_kernels(
    hardware: HardwareConfig, device: torch.device, tp_group: TensorParallelGroup, config: Any, vocabulary_size: int
) -> NumbaKernels | TorchKernels:
    """Pick the kernels. Only `auto` settles for less: what a flag names is used, or the service does not start."""
    if uses_numba(hardware):
        return NumbaKernels(hardware.cpu_matmul, _numba_dtype(hardware, config))
    dtype, name = choose_dtype(hardware.dtype, device, config.model_type), hardware.kernels
    if name == "auto" and device.type == "cpu":
        _log.warning("on a CPU, --dtype %s needs torch's kernels; --dtype auto is much faster", hardware.dtype)
        name = "torch"
    pool_dtype = torch.float8_e4m3fn if hardware.kv_cache_dtype == "fp8" else dtype
    reference = TorchKernels(device, dtype, pool_dtype)
    if name == "torch":
        return reference

    def triton_kernels() -> TorchKernels:
        from decode_service.kernels.gpu.backend import TritonKernels

        kernels = TritonKernels(device, dtype, pool_dtype)
        for sizes in ModelDimensions.distinct(config):
            check_kernels(kernels, reference, tp_group.own_sizes(sizes), vocabulary_size)
        return kernels

    instead = "torch's, which are much slower" if name == "auto" else None
    return try_fast_path(triton_kernels, tp_group, "the Triton kernels", instead) or reference


def _numba_dtype(hardware: HardwareConfig, config: Any) -> torch.dtype:
    """Pick the precision of the CPU's own kernels. `auto` is bfloat16 where that is faster and rounds no weight.

    A pinned product pins the precision too, so that it gives the same replies on the next machine.
    """
    if hardware.dtype != "auto":
        is_narrow = hardware.dtype == "bfloat16"
    elif hardware.cpu_matmul != "auto":
        is_narrow = hardware.cpu_matmul == "dot"
    else:
        is_narrow = IS_NATIVE and config.dtype == torch.bfloat16
    return torch.bfloat16 if is_narrow else torch.float32


def choose_dtype(name: str, device: torch.device, model_type: str) -> torch.dtype:
    """Pick the precision to compute in. For `auto`, it is the fastest in which the model is right."""
    if name != "auto":
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32 if device.type == "cpu" or overflows_float16(model_type) else torch.float16


def try_fast_path(attempt: Callable[[], T], tp_group: TensorParallelGroup, what: str, instead: str | None) -> T | None:
    """Return an attempt's result, or None if it fails on any rank. With nothing to use `instead`, raise."""
    result = None
    try:
        result = attempt()
    except StartupError:
        raise
    except Exception as error:  # Drivers and compilers raise many kinds.
        if instead is None:
            raise StartupError(f"{what}, asked for by name, failed the start-up check: {first_line(error)}") from None
        _log.warning("%s failed the start-up check (%s); using %s", what, first_line(error), instead)
    return result if tp_group.all_min(result is not None) else None
