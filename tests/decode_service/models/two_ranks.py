"""A program for one of two ranks. It ends well if they compute transformers' logits for each checkpoint's folder."""

from pathlib import Path

import torch

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.kernels.cpu.backend import NumbaKernels
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.models.registry import load_model
from decode_service.runner.model_runner import ModelRunner
from decode_service.runner.probes import probe
from tests.support.logits import QUANTIZED_TOLERANCE, TOLERANCE, reference_model
from tests.support.models import TOKENS
from tests.support.ranks import join_ranks


def main(rank, *folders):
    batch = probe(21, 21)
    for folder in folders:
        for overlaps in (False, True):
            group = TensorParallelGroup(rank, 2, overlaps)
            runner = ModelRunner(load_model(Checkpoint.find(folder), TOKENS, NumbaKernels(), group), group)
            runner.model.pool.allocate(21)
            hidden = runner.forward(batch)
            if not rank:
                decoded = Path(folder, "decoded")  # A quantized model's weights.
                source, tolerance = (decoded, QUANTIZED_TOLERANCE) if decoded.exists() else (folder, TOLERANCE)
                expected = reference_model(source)(torch.from_numpy(batch.tokens).long()[None]).logits[0, :, :TOKENS]
                torch.testing.assert_close(runner.model.compute_logits(hidden), expected, rtol=0, atol=tolerance)


if __name__ == "__main__":
    main(*join_ranks())
