from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import HardwareConfig
from decode_service.kernels.cpu.linear import default_matmul
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.startup.flag_checks import check_flags
from decode_service.startup.hardware import choose_dtype, choose_kernels, try_fast_path
from guiderail_shared.runtime.errors import StartupError

CPU, CARD = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize(
    ("family", "hardware", "required", "cause"),
    [
        ("llama", HardwareConfig("triton"), [], "--kernels triton needs a GPU, and .* CUDA"),
        ("llama", HardwareConfig(), ["cuda_graphs"], "--enable-cuda-graphs needs a GPU"),
        ("llama", HardwareConfig("numba"), ["overlap"], "--enable-overlap needs a GPU, and --kernels numba"),
        ("llama", HardwareConfig("numba", "float16"), [], "numba computes in float32 or bfloat16"),
        ("llama", HardwareConfig(tensor_parallel_size=33), [], "--tp 33 cannot share out 32 heads"),
        ("llama", HardwareConfig("torch", cpu_matmul="onednn"), [], "--cpu-matmul needs --kernels numba"),
        ("llama", HardwareConfig(dtype="float16", cpu_matmul="torch"), [], "--cpu-matmul needs --kernels numba"),
        ("llama", HardwareConfig(dtype="bfloat16", cpu_matmul="torch"), [], "torch does not multiply in --dtype bf"),
        ("llama", HardwareConfig(dtype="float32", cpu_matmul="dot"), [], "dot does not multiply in --dtype float32"),
        ("olmo2", HardwareConfig(tensor_parallel_size=2), [], "--tp needs Guiderail's own model code"),
        ("llama", HardwareConfig("numba", kv_cache_dtype="fp8"), [], "--kv-cache-dtype fp8 needs a GPU"),
        ("olmo2", HardwareConfig(), ["lora"], "--enable-lora needs Guiderail's own model code"),
        ("gemma2", HardwareConfig(dtype="float16"), [], "gemma2 overflows"),
    ],
)
def test_what_a_flag_names_and_cannot_have_is_refused_with_no_weights(family, hardware, required, cause, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    checkpoint = Checkpoint(Path("nowhere"), AutoConfig.for_model(family))
    check_flags(checkpoint, HardwareConfig(), frozenset())
    with pytest.raises(StartupError, match=cause):
        check_flags(checkpoint, hardware, frozenset(required))


def test_a_failed_check_falls_back_only_where_nothing_was_asked_for(caplog):
    assert try_fast_path(lambda: 1 / 0, TensorParallelGroup(), "the graphs", "none") is None
    assert "the graphs failed the start-up check (division by zero); using none" in caplog.text
    with pytest.raises(StartupError, match="the graphs, asked for by name, failed"):
        try_fast_path(lambda: 1 / 0, TensorParallelGroup(), "the graphs", None)


def test_a_cpu_computes_in_the_dtype_that_was_asked_for():
    config = SimpleNamespace(model_type="llama")
    assert (
        choose_kernels(HardwareConfig(dtype="bfloat16"), CPU, TensorParallelGroup(), config, 1).dtype == torch.bfloat16
    )


@pytest.mark.parametrize(
    ("dtype", "matmul", "processor", "weights", "chosen"),
    [
        ("auto", "auto", "native", torch.bfloat16, (torch.bfloat16, "dot")),
        ("auto", "auto", "plain", torch.bfloat16, (torch.float32, "widening")),
        ("auto", "auto", "native", torch.float16, (torch.float32, "onednn")),
        ("auto", "widening", "native", torch.bfloat16, (torch.float32, "widening")),
        ("auto", "onednn", "native", torch.bfloat16, (torch.float32, "onednn")),
        ("auto", "dot", "plain", torch.bfloat16, (torch.bfloat16, "dot")),
        ("float32", "auto", "native", torch.bfloat16, (torch.float32, "widening")),
        ("bfloat16", "auto", "plain", torch.float32, (torch.bfloat16, "dot")),
    ],
)
def test_a_cpu_takes_bfloat16_where_it_is_fast_unless_a_flag_decides(
    dtype, matmul, processor, weights, chosen, monkeypatch
):
    monkeypatch.setattr("decode_service.startup.hardware.IS_NATIVE", processor == "native")
    monkeypatch.setattr("decode_service.kernels.cpu.simd.FEATURES", [])
    config = SimpleNamespace(model_type="llama", dtype=weights)
    kernels = choose_kernels(HardwareConfig("numba", dtype, 1, matmul), CPU, TensorParallelGroup(), config, 1)
    kernels.matmul(torch.ones(3, 5, dtype=weights))
    assert (kernels.dtype, kernels.name.split()[-1]) == chosen


def test_bfloat16_goes_to_onednn_where_the_processor_has_amx(monkeypatch):
    monkeypatch.setattr("decode_service.kernels.cpu.simd.FEATURES", ["+amx-bf16"])
    assert default_matmul(torch.bfloat16, torch.bfloat16) == "onednn"


def kernels_with(matmul):
    hardware = HardwareConfig("numba", "float32", cpu_matmul=matmul)
    return choose_kernels(hardware, CPU, TensorParallelGroup(), SimpleNamespace(model_type="llama"), 1)


@pytest.mark.parametrize(
    ("flag", "dtype", "has_onednn", "chosen"),
    [
        ("auto", torch.bfloat16, True, "widening"),
        ("auto", torch.float16, True, "onednn"),
        ("auto", torch.float32, False, "torch"),
        ("torch", torch.bfloat16, True, "torch"),
    ],
)
def test_the_matrix_product_follows_the_weights_unless_it_is_pinned(flag, dtype, has_onednn, chosen, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: has_onednn)
    kernels = kernels_with(flag)
    assert kernels.matmul(torch.full((3, 5), 2, dtype=dtype))(torch.ones(1, 5)).tolist() == [[10, 10, 10]]
    assert kernels.name.endswith(f"--cpu-matmul {chosen}")


def test_a_pinned_matrix_product_never_rounds_the_weights():
    with pytest.raises(StartupError, match="widening needs weights in bfloat16"):
        kernels_with("widening").matmul(torch.ones(3, 5))


@pytest.mark.parametrize(
    ("has_bfloat16", "family", "dtype"),
    [
        (True, "gemma3_text", torch.bfloat16),
        (False, "gemma3_text", torch.float32),
        (False, "gemma2", torch.float32),
        (False, "llama", torch.float16),
    ],
)
def test_a_family_gets_a_dtype_that_it_tolerates(has_bfloat16, family, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    assert choose_dtype("auto", CARD, family) == dtype
