"""Compares logits with those of transformers in float32, by every route that the engine can take to them."""

from random import Random

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from compiler_service import compile_grammar
from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import Capacity, ModelOptions
from decode_service.engine.messages import EngineRequest, KeyedSnapshot, SamplingParams
from tests.support.engines import engine_of
from tests.support.models import runner_of

TOLERANCE = 1e-3  # Absolute, on logits that reach about 30.
QUANTIZED_TOLERANCE = 1e-2  # A CPU rounds the inputs of a quantized weight to 16 bits.
NARROW_TOLERANCE = 0.03  # For bfloat16, as a share of the logits' range.


def reference_model(folder):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **eager)


def assert_logits_match(name, kernels=None, decoded=None, **options):
    """For a quantized model, transformers gets the folder that has its weights `decoded`."""
    checkpoint, random = Checkpoint.find(str(name), ModelOptions(**options)), Random(0)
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
    reference = reference_model(decoded or checkpoint.folder)
    with torch.no_grad():
        for context, logits, kept in seen:
            expected = reference(torch.tensor([context]), logits_to_keep=1).logits[0, -1, : len(vocabulary)]
            is_narrow = runner.model.pool.kernels.dtype == torch.bfloat16
            tolerance = (
                NARROW_TOLERANCE * np.ptp(expected.numpy())
                if is_narrow
                else QUANTIZED_TOLERANCE
                if decoded
                else TOLERANCE
            )
            np.testing.assert_allclose(logits[kept], expected.numpy()[kept], rtol=0, atol=tolerance)
