"""What published multimodal checkpoints have that transformers does not write, and their configurations."""

import json

import pytest
import torch

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.checkpoint.model_config import read_config
from decode_service.config import HardwareConfig, ModelOptions
from decode_service.runner.probes import probe
from decode_service.startup.flag_checks import check_flags
from guiderail_shared.runtime.errors import StartupError
from tests.support.families import save_case
from tests.support.models import TEMPLATE, TOKENS, runner_of
from tests.support.quantized import change_config, change_tensors

SHARING = "model.language_model.layers.3.self_attn"


def logits_of(folder):
    return runner_of(Checkpoint.find(str(folder)), TOKENS, 9)(probe(9, 9))


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("qwen3_5_text", lambda _: {"mtp.fc.weight": torch.ones(3), "mtp.layers.0.mlp.up_proj.weight": torch.ones(3)}),
        (
            "gemma4_text",
            lambda _: {f"{SHARING}.{name}.weight": torch.ones(3) for name in ("k_proj", "v_proj", "k_norm")},
        ),
        (
            "qwen3_vl_moe_text",
            lambda old: {name: one.mT.contiguous() for name, one in old.items() if "experts" in name},
        ),
    ],
    ids=["a drafter", "keys that no layer reads", "transposed experts"],
)
def test_the_published_layout_gives_the_same_logits(case, changes, tmp_path):
    expected = logits_of(save_case(tmp_path, case))
    change_tensors(tmp_path, lambda old: old | changes(old))
    assert torch.equal(logits_of(tmp_path), expected)


def test_a_tensor_of_an_unknown_part_is_refused(tmp_path):
    change_tensors(
        save_case(tmp_path, "qwen3_vl_text"), lambda old: old | {"model.cross_attention.weight": torch.ones(3)}
    )
    with pytest.raises(StartupError, match=r"holds model\.cross_attention\.weight"):
        logits_of(tmp_path)


@pytest.mark.parametrize("nests", [False, True])
def test_overrides_reach_the_text_model(nests, tmp_path):
    overrides = {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}}
    options = ModelOptions(hf_overrides={"text_config": overrides} if nests else overrides)
    checkpoint = Checkpoint.find(str(save_case(tmp_path, "qwen3_5_text")), options)
    rope = checkpoint.config.rope_parameters
    assert (checkpoint.context_length, rope["rope_theta"], rope["partial_rotary_factor"]) == (2048, 500, 0.5)


def test_a_template_that_only_the_processor_has_is_used(tmp_path):
    (save_case(tmp_path, "mistral wrapped") / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert Checkpoint.find(str(tmp_path)).tokenizer()[0].chat_template == TEMPLATE


def test_the_wrappers_end_tokens_and_quantization_count(tmp_path):
    (save_case(tmp_path, "gemma3_text wrapped") / "generation_config.json").unlink()
    change_config(tmp_path, eos_token_id=[257, 7])
    assert Checkpoint.find(str(tmp_path)).tokenizer()[1].stop_tokens == {256, 257, 7}
    change_config(tmp_path, quantization_config={"quant_method": "hqq"})
    with pytest.raises(StartupError, match="quantized with hqq"):
        Checkpoint.find(str(tmp_path))


@pytest.mark.parametrize(
    ("case", "changes", "ranks", "cause"),
    [
        ("qwen3_5_text", {"hidden_act": "gelu"}, 1, "qwen3_5_text has an activation"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, 1, "qwen3_5_text has an activation"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, 1, "gemma4_text has .* a kind of attention"),
        ("qwen3_5_text", {}, 4, "3 key heads"),
    ],
)
def test_what_cannot_be_served_is_refused_without_its_weights(case, changes, ranks, cause, tmp_path):
    (save_case(tmp_path, case, **changes) / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=cause):
        check_flags(Checkpoint.find(str(tmp_path)), HardwareConfig(tensor_parallel_size=ranks), frozenset())


def test_an_override_that_no_type_of_layer_would_read_is_refused(tmp_path):
    with pytest.raises(ValueError, match="set rope_parameters in place of rope_theta"):
        read_config(save_case(tmp_path, "gemma3_text"), {"rope_theta": 5})
