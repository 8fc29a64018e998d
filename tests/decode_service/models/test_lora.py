"""Several adapters and the base model in one batch, against PEFT."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.checkpoint.peft import read_adapter
from decode_service.config import Capacity, LoraConfig
from decode_service.engine.messages import EngineRequest, SamplingParams
from decode_service.kernels.cpu.backend import NumbaKernels
from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.kernels.reference import TorchKernels
from decode_service.layers.lora import LoraSlots
from decode_service.runner import cuda_graphs
from tests.support.adapters import adapted_models, save_adapter
from tests.support.devices import DEVICE, device_engine
from tests.support.engines import Always, engine_of, finish, tokens_of
from tests.support.families import save_case
from tests.support.logits import NARROW_TOLERANCE, QUANTIZED_TOLERANCE, TOLERANCE
from tests.support.models import TOKENS, runner_of, with_states
from tests.support.quantized import FORMATS
from tests.support.ranks import run_on_two_ranks

PROMPT = [*range(30, 70)]  # Longer than a step.


def requests_for(adapters, prompt=PROMPT):
    sampling = SamplingParams(4, temperature=0, top_logprobs=20)
    return [
        EngineRequest(n, prompt, sampling, cache_salt=str(adapter), adapter=adapter)
        for n, adapter in enumerate(adapters)
    ]


def assert_pefts_logprobs(engine, requests, models, tolerance):
    events = finish(engine, *requests)
    for request in requests:
        tokens = tokens_of(events[request.id])
        text = torch.tensor([request.prompt + [token.id for token in tokens[:-1]]])
        with torch.no_grad():
            expected = models[request.adapter](text).logits[0, -4:, :TOKENS].log_softmax(1)
        for token, own in zip(tokens, expected, strict=True):
            ids, logprobs = zip(*token.alternatives, strict=True)
            np.testing.assert_allclose(logprobs, own[[*ids]], rtol=0, atol=tolerance)


def assert_adapters_match(folder, store, kernels=None, slots=3, tolerance=TOLERANCE):
    checkpoint, lora = Checkpoint.find(str(folder)), LoraSlots(config := LoraConfig(slots, store=store))
    runner = runner_of(checkpoint, TOKENS, 500, kernels, lora)
    models = adapted_models(folder / "decoded" if checkpoint.scheme else folder, lora, config)
    batches = []

    def model(batch):
        batches.append(set(batch.resident[batch.adapters[batch.adapters > 0] - 1]))
        return runner.rows(batch)

    capacity = with_states(runner, Capacity(100, 500, max_num_batched_tokens=32))
    engine = engine_of(model, checkpoint.tokenizer()[1], capacity, max_loras=slots)
    assert_pefts_logprobs(engine, requests_for([1, 0, 2, 3, 1]), models, tolerance)  # Cold, and chunked.
    assert_pefts_logprobs(engine, requests_for([3, 2, 0, 1], [*PROMPT, 7]), models, tolerance)  # Cached.
    assert max(map(len, batches)) == slots
    first = [model(torch.tensor([PROMPT])).logits[0, -1] for model in models]
    assert all((one - first[0]).abs().max() > 2 * tolerance for one in first[1:])


@pytest.mark.parametrize("case", ["llama biased", "phi3", "gemma2", "qwen3_5_text", "gemma4_text"])
def test_three_adapters_and_the_base_model_in_one_batch(case, tmp_path):
    assert_adapters_match(save_case(tmp_path / "model", case), tmp_path)


def test_adapters_that_take_turns_in_one_slot_leave_nothing_behind(tiny_model, tmp_path):
    for kernels in (NumbaKernels(), TorchKernels(torch.device("cpu"), torch.float32)):
        assert_adapters_match(tiny_model, tmp_path, kernels, slots=1)


def test_adapters_in_bfloat16(tiny_model, tmp_path):
    assert_adapters_match(tiny_model, tmp_path, NumbaKernels("dot", torch.bfloat16), tolerance=2 * NARROW_TOLERANCE)


def test_adapters_on_a_quantized_model(tmp_path):
    FORMATS["W4A16, but for the keys"](tmp_path / "model")
    assert_adapters_match(tmp_path / "model", tmp_path, tolerance=QUANTIZED_TOLERANCE)


@pytest.mark.slow
def test_adapters_under_graphs_drafts_and_overlap(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "BUCKETS", (4, 32))
    lora, kernels = LoraSlots(config := LoraConfig(2, store=tmp_path)), TritonKernels(DEVICE, torch.float32)
    options = {"graphs": True, "overlap": Always(), "free_rows": 500, "lora": lora, "max_loras": 2}
    engine, _ = device_engine(Checkpoint.find(str(tiny_model)), kernels, **options)
    assert_pefts_logprobs(
        engine, requests_for([1, 0, 2, 3], [5, 6] * 4), adapted_models(tiny_model, lora, config), TOLERANCE
    )


@pytest.mark.slow
def test_adapters_on_two_ranks(tmp_path):
    folders = [save_case(tmp_path / case, case) for case in ("qwen2", "phi3")]
    run_on_two_ranks("tests.decode_service.models.two_ranks_with_adapters", tmp_path, *folders)


def test_an_adapter_that_overflows_spoils_no_other_row():
    low_rank = TorchKernels(torch.device("cpu"), torch.float16).low_rank(2, 4, 8, [3])
    low_rank.store(1, 0, torch.full([4, 8], 6e4), torch.ones(3, 4))
    low_rank.store(2, 0, torch.ones(1, 8), torch.ones(3, 1))
    low_rank.add(torch.ones(3, 8).half(), out := torch.zeros(3, 3).half(), torch.tensor([1, 2, 0]))
    assert out[1:, 0].tolist() == [8, 0]


QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    lora = LoraSlots(LoraConfig(1))
    runner_of(Checkpoint.find(str(tiny_model)), TOKENS, 1, lora=lora)
    return save_adapter(tmp_path_factory.mktemp("adapter"), tiny_model), lora.shapes


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"use_dora": True}, {}, "sets use_dora"),
        ({"bias": "all"}, {}, "sets bias"),
        ({"modules_to_save": ["lm_head"]}, {}, "sets modules_to_save"),
        ({"peft_type": "IA3"}, {}, "peft_type is IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "may change the base model"),
        ({"init_lora_weights": "astra"}, {}, "may change the base model"),
        ({"alpha_pattern": {"(": 1}}, {}, "alpha_pattern cannot be read"),
        ({"lora_alpha": None}, {}, "lora_alpha"),
        ({}, {f"{QUERY}.lora_A.weight": torch.ones(16, 64)}, "another model: .*q_proj has 48 inputs and 48 outputs"),
        (
            {},
            {f"{QUERY}.lora_A.weight": torch.ones(17, 48), f"{QUERY}.lora_B.weight": torch.ones(48, 17)},
            "rank .* 17",
        ),
        ({}, {f"{QUERY}.lora_B.weight": None}, "only one of"),
        ({}, {f"{QUERY}.lora_B.weight": torch.full([48, 16], torch.nan)}, "q_proj has weights that are not numbers"),
        ({}, {f"{QUERY}.lora_A.weight".replace(".0.", ".2."): torch.ones(16, 48)}, "changes model.layers.2"),
        ({}, {"base_model.model.lm_head.lora_A.weight": torch.ones(16, 48)}, "changes lm_head"),
        ({}, {"base_model.model.model.embed_tokens.lora_embedding_A": torch.ones(1)}, "not the A or B"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_with_the_cause(settings, tensors, cause, saved, tmp_path):
    folder = shutil.copytree(saved[0], tmp_path / "adapter")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file({name: one for name, one in (load_file(weights) | tensors).items() if one is not None}, weights)
    with pytest.raises(ValueError, match=cause):
        read_adapter(folder, saved[1], 16)


def test_an_adapters_files_as_people_have_them(saved, tmp_path):
    folder, expected = shutil.copytree(saved[0], tmp_path / "adapter"), read_adapter(*saved, 16)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    text = config.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        config.write_text(text, encoding, newline="\r\n")
        torch.testing.assert_close(read_adapter(folder, saved[1], 16), expected)
    weights.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match=r"adapter_model.safetensors cannot be read"):
        read_adapter(folder, saved[1], 16)
    weights.rename(folder / "adapter_model.bin")
    with pytest.raises(ValueError, match="is a pickle"):
        read_adapter(folder, saved[1], 16)
