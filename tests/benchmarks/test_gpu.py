"""The GPU benchmark, in its tiny shape."""

import math
import os
import re
import subprocess
import sys
import time

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import tickets
from benchmarks.gpu.activity import CardActivity
from benchmarks.gpu.core import Recipe, train
from benchmarks.gpu.stand_in import write_stand_in
from benchmarks.gpu.tokenizer import make_tokenizer
from benchmarks.shapes import config_of
from tests.support.paths import ROOT
from tests.support.services import eventually


@pytest.mark.parametrize(("head", "is_tied"), [(16, True), (32, False)])
def test_a_stand_in_computes_what_its_core_does(head, is_tied, tmp_path):
    config = config_of("tiny")
    config.tie_word_embeddings = is_tied
    tokenizer, learned = make_tokenizer(config.vocab_size)
    core = train(Recipe(2, 2, head, steps=1, batch=1), tokenizer, learned, torch.device("cpu"))
    for parameter in core.parameters():  # Large enough for attention to matter.
        parameter.normal_(mean=float(parameter.ndim == 1), std=0.15)
    write_stand_in(tmp_path, config, core, tokenizer)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    chat = saved.apply_chat_template(tickets.case(7).messages, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(chat).logits[0]
    expected = core(chat).logits[0]
    assert len(saved) == logits.shape[1] == config.vocab_size > learned + 1
    assert (logits[:, : learned + 1] - expected).abs().max() < 0.05 * expected.abs().max()
    assert (logits[:, learned:] - logits[:, -1:]).abs().max() < 1e-3


async def test_the_cards_activity_is_the_mean_of_its_drivers_figures(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '40\\n[N/A]\\n100\\n'\nexec sleep 60\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with CardActivity("GPU-1") as activity:
        await eventually(lambda: activity.between(0, time.time()) == pytest.approx(0.7))
        assert math.isnan(activity.between(0, 1))


@pytest.mark.slow
def test_the_whole_benchmark_runs_with_no_card_and_no_network():
    command = [sys.executable, "-m", "benchmarks.gpu", "--shape", "tiny", "--no-tests", "--concurrency", "2"]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    invalid = dict(re.findall(r"^ (plain|schema|schema, top-p|new schemas) +2 .* (\d+) *$", result.stdout, re.M))
    assert invalid == dict.fromkeys(["plain", "schema", "schema, top-p", "new schemas"], "0")
    assert all(
        title in result.stdout for title in ("attention", "to sample", "four products", "experts", "prompts over HTTP")
    )
