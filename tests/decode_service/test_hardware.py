from types import SimpleNamespace

import pytest
import torch

from decode_service.engine.messages import Hardware
from decode_service.execution.hardware import choose_dtype, choose_kernels, claim_device, on_trial
from decode_service.model.ranks import Ranks
from shared.serving import StartupError

CPU, CARD = torch.device("cpu"), torch.device("cuda")


def test_triton_without_a_card_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(StartupError, match=r"--kernels triton needs a GPU, and .* CUDA"):
        claim_device(Hardware("triton"), Ranks(), "")


def test_a_failed_check_falls_back_only_where_nothing_was_asked_for(caplog):
    assert on_trial(lambda: 1 / 0, Ranks(), "the graphs", "none") is None
    assert "the graphs failed the start-up check (division by zero); using none" in caplog.text
    with pytest.raises(StartupError, match="the graphs, asked for by name, failed"):
        on_trial(lambda: 1 / 0, Ranks(), "the graphs", None)


def test_a_cpu_computes_in_the_dtype_that_was_asked_for():
    config = SimpleNamespace(model_type="llama")
    assert choose_kernels(Hardware(dtype="bfloat16"), CPU, Ranks(), config, 1).dtype == torch.bfloat16
    with pytest.raises(StartupError, match="numba computes in float32"):
        choose_kernels(Hardware("numba", "bfloat16"), CPU, Ranks(), config, 1)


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


def test_float16_is_refused_for_a_family_that_overflows_in_it():
    with pytest.raises(StartupError, match="gemma2 overflows"):
        choose_dtype("float16", CARD, "gemma2")
