"""Logits against those of transformers in float32, by every route that the engine can take to them."""

import json
import shutil
from random import Random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from compiler_service import compile_grammar
from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import Capacity
from decode_service.engine.messages import EngineRequest, KeyedSnapshot, SamplingParams
from decode_service.kernels.cpu import linear
from decode_service.kernels.cpu.backend import NumbaKernels
from decode_service.kernels.reference import TorchKernels
from guiderail_shared.runtime.errors import StartupError
from tests.support.engines import engine_of
from tests.support.models import SMALL_MODEL, runner_of, save_tiny_model

TOLERANCE = 1e-3  # Absolute, on logits that reach about 30.
NARROW_TOLERANCE = 0.03  # For bfloat16, as a share of the logits' range.
NARROW = NumbaKernels("dot", torch.bfloat16)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}


def assert_logits_match(name, kernels=None):
    checkpoint, random = Checkpoint.find(str(name)), Random(0)
    _, vocabulary = checkpoint.tokenizer()
    runner, stored, seen = runner_of(checkpoint, len(vocabulary), 200, kernels), np.zeros(200, int), []

    def model(batch):
        stored[batch.slots], logits = batch.tokens, runner.rows(batch)
        for index, row in enumerate(batch.wanted):
            context = stored[batch.context[batch.starts[row] :][: batch.positions[row] + 1]]
            seen.append((context.tolist(), np.asarray(logits[index]).copy(), batch.narrow.get(index, slice(None))))
        return logits

    engine = engine_of(model, vocabulary, Capacity(100, 200, max_num_batched_tokens=32))

    def tokens(count):
        return [random.randrange(20, 250) for _ in range(count)]

    def run(*prompts, snapshot=None):
        for number, prompt in enumerate(prompts):
            engine.add(EngineRequest(number, prompt, SamplingParams(max_tokens=3), snapshot if number % 2 else None))
        reports = []
        while not engine.is_idle:
            reports.append(engine.step())
        return [report.counts["plain_rows"] for report in reports]

    prefix = tokens(30)
    assert run(prefix) == [30, 1, 1]  # cold
    assert run(prefix[:25] + tokens(4)) == [4, 1, 1]  # from a cached prefix
    assert run(tokens(70)) == [32, 32, 6, 1, 1]  # chunked
    digits, cold = KeyedSnapshot("digits", compile_grammar("[0-9]+x", "regex").to_bytes()), tokens(12)
    assert run(cold, cold + tokens(3), tokens(1), tokens(50), prefix, snapshot=digits)[:2] == [32, 32]  # mixed
    run(tokens(90), tokens(60))
    assert 1 < run(prefix + tokens(2))[0] <= 32  # after evictions
    reference = AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        for context, logits, kept in seen:
            expected = reference(torch.tensor([context]), logits_to_keep=1).logits[0, -1, : len(vocabulary)]
            is_narrow = runner.model.pool.kernels.dtype == torch.bfloat16
            tolerance = NARROW_TOLERANCE * np.ptp(expected.numpy()) if is_narrow else TOLERANCE
            np.testing.assert_allclose(logits[kept], expected.numpy()[kept], rtol=0, atol=tolerance)


def test_the_real_model():
    assert_logits_match(SMALL_MODEL)


@pytest.mark.slow
def test_the_real_model_in_bfloat16():
    assert_logits_match(SMALL_MODEL, NARROW)


@pytest.mark.parametrize("kind", linear.MATMULS[torch.float32])
def test_each_matrix_product(kind, tiny_model):
    assert_logits_match(tiny_model, NumbaKernels(kind))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": torch.float32, "tie_word_embeddings": True, "num_key_value_heads": 4, "head_dim": 80}),
        ("llama", {"dtype": torch.float16, "attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE}),
        ("mistral", {"sliding_window": 41, "num_key_value_heads": 1}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen3", {"head_dim": 128, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
        ("llama", {"hidden_act": "gelu"}),
        ("gemma2", {"sliding_window": 30, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 5}),
        ("gemma3_text", {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}),
        ("gpt2", {"num_key_value_heads": 4}),
        ("gpt_oss", {"sliding_window": 25, "num_local_experts": 4, "num_experts_per_tok": 2}),
        ("granite", {"attention_multiplier": 0.1, "logits_scaling": 2.0}),
        ("mixtral", {"num_local_experts": 4, "dtype": torch.float32}),
        ("olmo2", {"sliding_window": 16}),
        ("phi3", {"pad_token_id": None}),
        ("smollm3", {"pad_token_id": None, "no_rope_layer_interval": 2}),
    ],
)
def test_each_family(family, options, tmp_path):
    folder = save_tiny_model(tmp_path, family, **options)
    for kernels in (NumbaKernels("torch"), NARROW, TorchKernels(torch.device("cpu"), torch.float32)):
        assert_logits_match(folder, kernels)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "t5"}, "t5, is not a text-only decoder"),
        ({"model_type": "mamba"}, "mamba, does not use"),
        ({"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}, "lfm2, has conv layers"),
        ({"model_type": "gemma2"}, "gemma2 .* do not hold"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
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
