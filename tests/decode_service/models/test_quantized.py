"""Quantized checkpoints against transformers, which gets their weights as their formats' own libraries decode them."""

import shutil

import pytest
import torch

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import ModelOptions
from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.kernels.reference import TorchKernels
from decode_service.runner.probes import probe
from guiderail_shared.runtime.errors import StartupError
from tests.support.devices import DEVICE
from tests.support.families import save_case
from tests.support.logits import assert_logits_match, reference_model
from tests.support.models import SMALL_MODEL, TOKENS, runner_of
from tests.support.quantized import FORMATS, change_tensors
from tests.support.ranks import run_on_two_ranks

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {name: tmp_path_factory.mktemp("quantized") for name in FORMATS}
    for name, write in FORMATS.items():
        write(found[name])
    return found


def logits_of(folder, kernels=None, size=TOKENS, batch=None, **options):
    return runner_of(Checkpoint.find(str(folder), ModelOptions(**options)), size, 200, kernels)(batch or probe(9, 9))


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(name, folders):
    assert Checkpoint.find(str(folders[name])).scheme
    assert_logits_match(folders[name], decoded=folders[name] / "decoded")
    kernels = TorchKernels(torch.device("cpu"), torch.float32)
    torch.testing.assert_close(
        logits_of(folders[name], kernels), logits_of(folders[name] / "decoded"), rtol=0, atol=1e-2
    )


@pytest.mark.slow
def test_each_format_on_two_ranks(folders, tmp_path):
    run_on_two_ranks("tests.decode_service.models.two_ranks", tmp_path, *folders.values())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["experts in W4A16", "GPTQ in act order", "FP8 by block"])
def test_a_quantized_model_on_the_triton_kernels(name, folders):
    logits = logits_of(folders[name], TritonKernels(DEVICE, torch.float32)).cpu()
    torch.testing.assert_close(logits, logits_of(folders[name] / "decoded"), rtol=0, atol=1e-2)


@pytest.mark.parametrize("case", ["llama biased", "granitemoe", "qwen3_moe", "gpt_oss", "lfm2_moe"])
def test_weights_are_rounded_as_they_load(case, tmp_path):
    folder = save_case(tmp_path, case, num_experts_per_tok=5)  # All of them, since rounding would decide near ties.
    plain = logits_of(folder)
    errors = [(logits_of(folder, quantization=method) - plain).norm() / plain.norm() for method in ("int8", "fp8")]
    assert 1e-4 < errors[0] < 0.03 and errors[0] < errors[1] < 0.15


def test_a_pool_in_fp8_takes_half_the_bytes_and_changes_logits_a_little(tiny_model):
    checkpoint, cpu = Checkpoint.find(str(tiny_model)), torch.device("cpu")
    plain, narrow = (
        runner_of(checkpoint, TOKENS, 30, TorchKernels(cpu, torch.float16, own)) for own in (None, torch.float8_e4m3fn)
    )
    assert narrow.model.pool.bytes_per_slot * 2 == plain.model.pool.bytes_per_slot
    expected = plain(probe(30, 30)).float()
    assert 1e-3 < (narrow(probe(30, 30)) - expected).norm() / expected.norm() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(("method", "most"), [("int8", 0.005), ("fp8", 0.05)])
def test_rounding_barely_changes_what_a_trained_model_expects(method, most):
    checkpoint = Checkpoint.find(SMALL_MODEL)
    tokenizer, vocabulary = checkpoint.tokenizer()
    tokens = tokenizer.encode(
        "Maria Lopez ordered 12 desk lamps on 3 May. Two of them arrived broken, so she wrote to us."
    )
    batch = probe(len(tokens), len(tokens))
    batch.tokens[:] = tokens
    ours = logits_of(SMALL_MODEL, None, len(vocabulary), batch, quantization=method).log_softmax(1)
    theirs = reference_model(checkpoint.folder)(torch.tensor([tokens])).logits[0].log_softmax(1)
    assert torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True) < most


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("FP8 by channel", lambda old: {"model.norm.weight": old["model.norm.weight"].char()}, "stored as I8"),
        ("FP8 by tensor", lambda old: {f"{UP}.weight_scale": None}, f"holds {UP}.weight_scale"),
        ("FP8 by tensor", lambda old: {f"{UP}.weight_scale": torch.ones(7, 2)}, "fits no known layout"),
        ("FP8 by tensor", lambda old: {f"{UP}.weight": old[f"{UP}.weight"].to(torch.float8_e5m2)}, "stored as F8_E5M2"),
        ("ModelOpt", lambda old: {f"{UP}.pre_quant_scale": torch.ones(128)}, f"holds {UP}.pre_quant_scale,"),
        ("W8A16", lambda old: {f"{UP}.weight_scale": torch.ones(384, 5)}, "5 groups of scales"),
        ("GPTQ", lambda old: {f"{UP}.g_idx": torch.full([128], 9, dtype=torch.int32)}, "a group that has no scale"),
        ("GPTQ", lambda old: {f"{UP}.bias": torch.ones(384)}, f"holds {UP}.bias,"),
        ("AWQ", lambda old: {f"{UP}.qweight": old[f"{UP}.qweight"][:64]}, "has the shape"),
    ],
)
def test_tensors_that_would_be_read_wrongly_are_refused(name, changes, cause, folders, tmp_path):
    folder = shutil.copytree(folders[name], tmp_path / "model")
    change_tensors(folder, lambda old: {key: value for key, value in (old | changes(old)).items() if value is not None})
    with pytest.raises(StartupError, match=cause):
        logits_of(folder)


def test_biases_of_zero_and_wrongly_labelled_zero_points_do_no_harm(folders, tmp_path):
    folder = shutil.copytree(folders["GPTQ"], tmp_path / "model")
    change_tensors(
        folder, lambda old: old | {f"{UP}.bias": torch.zeros(384), f"{UP}.qzeros": old[f"{UP}.qzeros"] + 0x11111111}
    )
    assert torch.equal(logits_of(folder), logits_of(folders["GPTQ"]))
