"""Compares logits with those of transformers in float32, by every route that the engine can take to them."""

from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from compiler_service import compile_grammar
from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.config import Capacity, ModelOptions
from decode_service.engine.messages import EngineRequest, KeyedSnapshot, SamplingParams, TokenOrigin
from tests.support.engines import engine_of
from tests.support.models import runner_of, with_states

TOLERANCE = 1e-3  # Absolute, on logits that reach about 30.
QUANTIZED_TOLERANCE = 1e-2  # A CPU rounds the inputs of a quantized weight to 16 bits.
NARROW_TOLERANCE = 0.03  # For bfloat16, as a share of the logits' range.


def reference_model(folder, dtype=torch.float32):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    is_wrapped = hasattr(AutoConfig.from_pretrained(folder), "text_config")
    return (AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM).from_pretrained(
        folder, dtype=dtype, **eager
    )


def reference_logits(folder, contexts, size, dtype=torch.float32):
    """Map each context to the logits that follow it. One pass serves all that a context starts with."""
    reference, known = reference_model(folder, dtype).requires_grad_(False), {}
    for context in sorted(contexts, key=len, reverse=True):
        if context not in known:
            rows = reference(torch.tensor([context])).logits[0, :, :size].float().numpy()
            known |= {context[:end]: row for end, row in enumerate(rows, 1)}
    return known


def assert_logits_match(name, kernels=None, decoded=None, **options):
    """For a quantized model, transformers gets the folder that has its weights `decoded`."""
    checkpoint, random = Checkpoint.find(str(name), ModelOptions(**options)), Random(0)
    _, vocabulary = checkpoint.tokenizer()
    runner, stored, seen = runner_of(checkpoint, len(vocabulary), 200, kernels), np.zeros(200, int), []

    def model(batch):
        stored[batch.slots], logits = batch.tokens, runner.rows(batch)
        for index, row in enumerate(batch.wanted):
            context = stored[batch.context[batch.starts[row] :][: batch.positions[row] + 1]]
            seen.append(
                (tuple(context.tolist()), np.asarray(logits[index]).copy(), batch.narrow.get(index, slice(None)))
            )
        return logits

    capacity = with_states(runner, Capacity(100, 200, 8, 32))
    engine, counts = engine_of(model, vocabulary, capacity), Counter()

    def tokens(count):
        return [random.randrange(20, 250) for _ in range(count)]

    def run(*prompts, snapshot=None, max_tokens=3):
        for number, prompt in enumerate(prompts):
            engine.add(EngineRequest(number, prompt, SamplingParams(max_tokens), snapshot if number % 2 else None))
        reports = []
        while not engine.is_idle:
            reports.append(engine.step())
            counts.update(reports[-1].counts)
            counts.update(token.origin for event in reports[-1].events for token in event.tokens)
        return [report.counts["plain_rows"] for report in reports]

    prefix = tokens(30)
    assert run(prefix) == [30, 1, 1]  # cold
    if capacity.saved_states:  # This shows where to save a state.
        assert run(prefix[:25] + tokens(4)) == [29, 1, 1]
    assert run(prefix[:25] + tokens(4)) == [4, 1, 1]  # from a cached prefix
    assert run(tokens(70)) == [32, 32, 6, 1, 1]  # chunked
    digits, cold = KeyedSnapshot("digits", compile_grammar("[0-9]+x", "regex").to_bytes()), tokens(12)
    assert run(cold, cold + tokens(3), tokens(1), tokens(50), prefix, snapshot=digits)[:2] == [32, 32]  # mixed
    run(tokens(90), tokens(60))
    assert 1 < run(prefix + tokens(2))[0] <= 32  # after evictions
    engine = engine_of(model, vocabulary, replace(capacity, slots=24, max_model_len=24), free_rows=1e6)
    run([50, 51, 52] * 3, tokens(3) * 3, max_tokens=7)
    assert counts["preemptions"] and counts["guesses"] > counts[TokenOrigin.DRAFTED]  # and after rejected drafts
    contexts, is_narrow = [context for context, _, _ in seen], runner.model.pool.kernels.dtype == torch.bfloat16
    expected = reference_logits(decoded or checkpoint.folder, contexts, len(vocabulary))
    errors = np.array([np.abs(own[kept] - expected[context][kept]).max(initial=0) for context, own, kept in seen])
    if not is_narrow:
        assert errors.max() <= (QUANTIZED_TOLERANCE if decoded else TOLERANCE)
        return
    ranges = np.array([np.ptp(expected[context]) for context in contexts])
    if any(ModelDimensions.of(checkpoint.config).state):
        # A delta net normalizes outputs that may nearly cancel, so in bfloat16 a few rows stray far, and which ones
        # depends on the processor. On the whole it must do about as well as transformers does in bfloat16.
        theirs = reference_logits(decoded or checkpoint.folder, contexts, len(vocabulary), torch.bfloat16)
        their_errors = np.array([np.abs(theirs[context] - expected[context]).max() for context in contexts])
        assert (errors / ranges).mean() <= min(1.25 * (their_errors / ranges).mean(), NARROW_TOLERANCE)
        assert (errors / ranges).max() <= 0.2
    else:
        assert (errors / ranges).max() <= NARROW_TOLERANCE
