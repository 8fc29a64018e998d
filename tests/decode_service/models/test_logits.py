"""Logits against those of transformers in float32, by every route that the engine can take to them."""

import json
import shutil

import pytest
import torch

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.kernels.cpu import linear
from decode_service.kernels.cpu.backend import NumbaKernels
from decode_service.kernels.reference import TorchKernels
from decode_service.models.registry import FAMILIES, family_of
from guiderail_shared.runtime.errors import StartupError
from tests.support.families import CASES, save_case
from tests.support.logits import assert_logits_match
from tests.support.models import SMALL_MODEL, runner_of, save_tiny_model

NARROW = NumbaKernels("dot", torch.bfloat16)
WIDE = NumbaKernels(), TorchKernels(torch.device("cpu"), torch.float32)


def test_the_real_model():
    assert_logits_match(SMALL_MODEL)


@pytest.mark.slow
def test_the_real_model_in_bfloat16():
    assert_logits_match(SMALL_MODEL, NARROW)


@pytest.mark.parametrize("kind", linear.MATMULS[torch.float32])
def test_each_matrix_product(kind, tiny_model):
    assert_logits_match(tiny_model, NumbaKernels(kind))


def test_every_family_has_a_case():
    assert {case.split()[0] for case in CASES} == set(FAMILIES)


@pytest.mark.parametrize("case", CASES)
def test_each_family(case, tmp_path):
    config = Checkpoint.find(str(save_case(tmp_path, case))).config
    assert family_of(config)
    for kernels in WIDE:
        assert_logits_match(tmp_path, kernels)
    # Rounding would decide a near tie between two experts, so all are used.
    if top_k := CASES[case].keys() & {"num_experts_per_tok", "top_k_experts"}:
        save_case(tmp_path, case, **dict.fromkeys(top_k, 5))
    assert_logits_match(tmp_path, NARROW)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("gemma2", CASES["gemma2"] | {"hidden_activation": "relu"}),
        ("gpt2", {"num_key_value_heads": 4}),
        ("gpt_oss", CASES["gpt_oss"] | {"hidden_act": "gelu"}),
        ("olmo2", {"sliding_window": 16}),
    ],
)
def test_models_that_run_on_transformers_layers(family, options, tmp_path):
    assert not family_of(Checkpoint.find(str(save_tiny_model(tmp_path, family, **options))).config)
    for kernels in (*WIDE, NARROW):
        assert_logits_match(tmp_path, kernels)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("glm4_moe", {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
        ("seed_oss", {}),
        ("olmo3", {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}),
    ],
)
def test_families_that_have_a_call_format_but_are_not_tuned(family, options, tmp_path):
    assert not family_of(Checkpoint.find(str(save_tiny_model(tmp_path, family, **options))).config)
    assert_logits_match(tmp_path)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe_lite"])
def test_latent_attention_is_refused_by_its_configuration_alone(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(StartupError, match=f"{family}, has latent attention"):
        Checkpoint.find(str(tmp_path))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "t5"}, "t5, is not a text-only decoder"),
        ({"model_type": "mamba"}, "mamba, does not use"),
        ({"layer_types": ["conv", "full_attention"]}, "llama, has conv layers"),
        ({"model_type": "paligemma"}, "paligemma, is not a text-only decoder"),
        ({"model_type": "olmo2"}, "olmo2 .* do not hold"),
        ({"model_type": "gemma2"}, "holds model.layers.0.pre_feedforward_layernorm"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"intermediate_size": 64}, "has the shape"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"num_hidden_layers": 1}, "holds model.layers.1.input_layernorm.weight and 8 more"),
    ],
)
def test_a_model_that_would_be_served_wrongly_is_refused(change, cause, tiny_model, tmp_path):
    config = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StartupError, match=cause):
        runner_of(Checkpoint.find(str(config.parent)), 10, 10)


def test_a_model_whose_tokens_meet_outside_attention_is_refused(tmp_path, monkeypatch):
    checkpoint = Checkpoint.find(str(save_tiny_model(tmp_path, "olmo2")))
    monkeypatch.setattr("transformers.models.olmo2.modeling_olmo2.Olmo2MLP.forward", lambda _, x: x.cumsum(1))
    with pytest.raises(StartupError, match=r"olmo2 .* its logits are not"):
        runner_of(checkpoint, 200, 10)
