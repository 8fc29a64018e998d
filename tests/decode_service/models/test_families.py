"""What every family must allow besides the right logits: CUDA graphs and tensor parallelism."""

import re

import pytest
import torch

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.kernels.interface import Scans
from decode_service.kernels.reference import TorchKernels
from decode_service.layers.inputs import ModelInputs
from decode_service.models.registry import FAMILIES
from tests.support.families import CASES, save_case
from tests.support.logits import assert_logits_match
from tests.support.models import TOKENS, runner_of, save_tiny_model
from tests.support.paths import ROOT
from tests.support.ranks import run_on_two_ranks


class Shapes(TorchKernels):
    """Kernels on tensors that have no values, so that reading one on the host raises."""

    def attend(self, queries, *_):
        return queries

    def convolve(self, x, *_):
        return x

    def delta_rule(self, x, rule, matrices, scans):
        return x.new_empty(len(x), matrices.shape[1], matrices.shape[3])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {case: save_case(tmp_path_factory.mktemp("family"), case) for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_a_pass_reads_no_value_on_the_host_so_that_a_graph_can_replay_it(case, folders):
    model = runner_of(
        Checkpoint.find(str(folders[case])), TOKENS, 16, Shapes(torch.device("meta"), torch.bfloat16)
    ).model
    rows = torch.empty(5, dtype=torch.int32, device="meta")
    logits = model.compute_logits(model.forward(ModelInputs(rows, rows, rows, [], scans=Scans(rows, rows, 0)), None))
    assert (logits.shape, logits.dtype) == ((5, TOKENS), torch.bfloat16)


@pytest.mark.slow
def test_two_ranks_compute_the_logits_of_transformers(folders, tmp_path):
    run_on_two_ranks("tests.decode_service.models.two_ranks", tmp_path, *folders.values())


def test_the_manuals_example_of_a_new_family_is_right(tmp_path, monkeypatch):
    example = {}
    exec(re.search(r"```python(.*?)```", (ROOT / "docs/adding-a-model.md").read_text(), re.DOTALL)[1], example)
    monkeypatch.setitem(FAMILIES, "seed_oss", example["SeedOssModel"])
    assert_logits_match(save_tiny_model(tmp_path, "seed_oss", pad_token_id=None, attention_bias=True))
