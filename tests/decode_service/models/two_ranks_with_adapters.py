"""A program for one of two ranks. It ends well if they compute PEFT's logits for adapters on each checkpoint."""

from pathlib import Path

import numpy as np
import torch

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import LoraConfig
from decode_service.kernels.cpu.backend import NumbaKernels
from decode_service.layers.lora import LoraSlots
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.models.registry import load_model
from decode_service.runner.model_runner import ModelRunner
from decode_service.runner.probes import probe
from tests.support.adapters import adapted_models
from tests.support.logits import TOLERANCE
from tests.support.models import TOKENS
from tests.support.ranks import join_ranks


def main(rank, *folders):
    slots, resident = np.array([1, 0, 3, 2], np.int32), np.array([2, 3, 1], np.int32)
    batch = probe(28, 7)._replace(adapters=slots.repeat(7), resident=resident)
    for folder, overlaps in zip(folders, (False, True), strict=True):
        group, lora = (
            TensorParallelGroup(rank, 2, overlaps),
            LoraSlots(config := LoraConfig(3, store=Path(folder, f"{rank}"))),
        )
        runner = ModelRunner(load_model(Checkpoint.find(folder), TOKENS, NumbaKernels(), group, lora=lora), group, lora)
        runner.model.pool.allocate(28)
        models, hidden = adapted_models(folder, lora, config), runner.forward(batch)
        if not rank:
            texts = zip([2, 0, 1, 3], torch.from_numpy(batch.tokens).long().view(4, 1, 7), strict=True)
            expected = torch.cat([models[adapter](text).logits[0, :, :TOKENS] for adapter, text in texts])
            torch.testing.assert_close(runner.model.compute_logits(hidden), expected, rtol=0, atol=TOLERANCE)


if __name__ == "__main__":
    main(*join_ranks())
