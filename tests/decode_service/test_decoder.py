"""Logits against those of transformers in float32, by every route that the engine can take to them."""

import json
import shutil
from random import Random

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from compiler_service import compile_grammar
from decode_service.engine import engine as engine_module
from decode_service.engine.engine import Engine
from decode_service.engine.messages import Capacity, Plan, Request, Sampling
from decode_service.kernels import linear
from decode_service.model.checkpoint import Checkpoint
from decode_service.model.decoder import Decoder
from shared.serving import StartupError
from tests.support.models import SMALL_MODEL, save_tiny_model

TOLERANCE = 1e-3  # Absolute, on logits that reach about 30.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}


def assert_logits_match(name, monkeypatch, kind=None):
    checkpoint, random = Checkpoint.find(str(name)), Random(0)
    _, vocabulary = checkpoint.tokenizer()
    engine = Engine(Decoder(checkpoint, len(vocabulary), 200, kind), vocabulary, Capacity(100, 200, rows=32))
    seen, sample = [], engine_module.sample
    monkeypatch.setattr(
        engine_module, "sample", lambda row, s: seen.append((s.tokens[:], row.copy())) or sample(row, s)
    )

    def tokens(count):
        return [random.randrange(20, 250) for _ in range(count)]

    def run(*prompts, plan=None):
        for number, prompt in enumerate(prompts):
            engine.add(Request(number, prompt, Sampling(max_tokens=3), plan if number % 2 else None))
        reports = []
        while not engine.is_idle:
            reports.append(engine.step())
        return [report.computed_tokens for report in reports]

    prefix = tokens(30)
    assert run(prefix) == [30, 1, 1]  # cold
    assert run(prefix[:25] + tokens(4)) == [4, 1, 1]  # from a cached prefix
    assert run(tokens(70)) == [32, 32, 6, 1, 1]  # chunked
    digits, cold = Plan("digits", compile_grammar("[0-9]+x", "regex").to_bytes()), tokens(12)
    assert run(cold, cold + tokens(3), tokens(1), tokens(50), prefix, plan=digits)[:2] == [32, 32]  # mixed
    run(tokens(90), tokens(60))
    assert 1 < run(prefix + tokens(2))[0] <= 32  # after evictions
    reference = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    with torch.no_grad():
        for context, logits in seen:
            expected = reference(torch.tensor([context]), logits_to_keep=1).logits[0, -1, : len(vocabulary)]
            np.testing.assert_allclose(logits, expected, rtol=0, atol=TOLERANCE)


def test_the_real_model(monkeypatch):
    assert_logits_match(SMALL_MODEL, monkeypatch)


@pytest.mark.parametrize("kind", linear.candidates(torch.bfloat16))
def test_each_matrix_product(kind, tiny_model, monkeypatch):
    assert_logits_match(tiny_model, monkeypatch, kind)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"dtype": torch.float32, "tie_word_embeddings": True, "num_key_value_heads": 4, "head_dim": 80}),
        ("llama", {"dtype": torch.float16, "attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE}),
        ("mistral", {"sliding_window": 100, "num_key_value_heads": 1}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen3", {"head_dim": 128}),
    ],
)
def test_each_family(family, options, tmp_path, monkeypatch):
    assert_logits_match(save_tiny_model(tmp_path, family, **options), monkeypatch)


@pytest.mark.parametrize("kind", linear.candidates(torch.bfloat16))
def test_matrix_products_of_ragged_shapes(kind):
    torch.manual_seed(0)
    for outputs, inputs in (1, 1), (33, 7), (96, 64), (70, 130):
        weight = torch.randn(outputs, inputs).bfloat16()
        for rows in (*range(15), 97, 200):
            x = torch.randn(rows, inputs)
            torch.testing.assert_close(kind(weight)(x), x @ weight.float().T, rtol=0, atol=1e-4)


def test_the_context_ends_where_a_sliding_window_would_begin_to_slide(tmp_path):
    assert Checkpoint.find(str(save_tiny_model(tmp_path, "mistral", sliding_window=100))).context_length == 100


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"intermediate_size": 64}, "has the shape"),
        ({"num_hidden_layers": 3}, "layers.2"),
    ],
)
def test_a_model_that_would_be_served_wrongly_is_refused(change, cause, tiny_model, tmp_path):
    config = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StartupError, match=cause):
        Decoder(Checkpoint.find(str(config.parent)), 10, 10)
