"""Refuses flags that this machine or this model cannot honour. It needs no weights, so it runs before their download.

What a flag names is used, or the service does not start. Only `auto` settles for less.
"""

import os

import torch

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.checkpoint.model_config import needs_own_code
from decode_service.config import HardwareConfig
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.models.registry import family_of
from guiderail_shared.runtime.errors import StartupError

_OVERFLOW_FLOAT16 = ("gemma2", "gemma3", "gemma4", "glm4")  # Their activations pass 65,504.
_ONLY_DTYPE = {"widening": "float32", "torch": "float32", "dot": "bfloat16"}  # By --cpu-matmul.


def overflows_float16(model_type: str) -> bool:
    return model_type.startswith(_OVERFLOW_FLOAT16)


def check_flags(checkpoint: Checkpoint, hardware: HardwareConfig, required: frozenset[str]) -> None:
    """Raise a `StartupError` for the first flag that cannot be met. `required` holds the features that flags name."""
    family = checkpoint.config.model_type
    if needs_own_code(checkpoint.config) and not family_of(checkpoint.config):
        raise StartupError(f"this {family} has an activation, a RoPE or a kind of attention that is not supported")
    for flag, is_given in (
        ("--tp", hardware.tensor_parallel_size > 1),
        ("--enable-cuda-graphs", "cuda_graphs" in required),
        ("--kv-cache-dtype fp8", hardware.kv_cache_dtype == "fp8"),
        ("--enable-lora", "lora" in required),
        (f"quantization with {checkpoint.quantization}", checkpoint.quantization),
    ):
        if is_given and not family_of(checkpoint.config):
            raise StartupError(f"{flag} needs Guiderail's own model code, and this {family} runs on transformers'")
    for sizes in ModelDimensions.distinct(checkpoint.config):
        TensorParallelGroup(size=hardware.tensor_parallel_size).shard(sizes)
    if (most := getattr(checkpoint.config, "linear_num_key_heads", None)) and hardware.tensor_parallel_size > most:
        raise StartupError(f"--tp {hardware.tensor_parallel_size} cannot share out the {most} key heads of a delta net")
    if hardware.dtype == "float16" and overflows_float16(family):
        raise StartupError(f"a {family} overflows in --dtype float16; use bfloat16 or float32")
    if hardware.kernels == "numba" and hardware.dtype == "float16":
        raise StartupError("--kernels numba computes in float32 or bfloat16, not in --dtype float16")
    if hardware.cpu_matmul != "auto" and not uses_numba(hardware):
        raise StartupError("--cpu-matmul needs --kernels numba, which computes on the CPU in float32 or bfloat16")
    if _ONLY_DTYPE.get(hardware.cpu_matmul, hardware.dtype) != hardware.dtype != "auto":
        raise StartupError(f"--cpu-matmul {hardware.cpu_matmul} does not multiply in --dtype {hardware.dtype}")
    if hardware.kernels == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        _need_card("--kernels triton", hardware)
    if hardware.kv_cache_dtype == "fp8" and hardware.kernels != "torch":
        _need_card("--kv-cache-dtype fp8", hardware)
        if torch.cuda.get_device_capability() < (8, 9):
            raise StartupError("--kv-cache-dtype fp8 needs a card that has FP8, such as an L4 or an H100")
    if "cuda_graphs" in required:
        _need_card("--enable-cuda-graphs", hardware)
    if "overlap" in required and hardware.kernels in ("auto", "numba"):  # The other kernels overlap on any device.
        _need_card("--enable-overlap", hardware)


def uses_numba(hardware: HardwareConfig) -> bool:
    """Tell whether these flags lead to the CPU's own kernels, on this machine."""
    is_default = hardware.kernels == "auto" and hardware.dtype != "float16" and not torch.cuda.is_available()
    return is_default or hardware.kernels == "numba"


def _need_card(flag: str, hardware: HardwareConfig) -> None:
    if hardware.kernels == "numba":
        raise StartupError(f"{flag} needs a GPU, and --kernels numba keeps to the CPU")
    if torch.cuda.is_available():
        return
    if not torch.version.cuda:
        raise StartupError(f"{flag} needs a GPU, and torch {torch.__version__} is built without CUDA")
    driver = f"an NVIDIA driver for CUDA {torch.version.cuda}"
    raise StartupError(f"{flag} needs a GPU, and torch finds none that it can use; it needs {driver}")
