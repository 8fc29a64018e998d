"""Both forms of the penalties, against transformers' repetition penalty and OpenAI's formula for the others."""

import numpy as np
import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from decode_service.kernels.gpu import penalties
from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.kernels.reference import TorchKernels
from tests.support.devices import DEVICE
from tests.support.kernels import on_device


@pytest.mark.parametrize("kind", [TritonKernels, TorchKernels])
def test_each_token_is_penalized_once_and_nothing_else_is_touched(kind, monkeypatch):
    monkeypatch.setattr(penalties, "_BLOCK", 32)
    random, size = np.random.default_rng(0), 61
    padded = torch.from_numpy(random.normal(scale=3, size=(9, 64)).astype(np.float32))
    padded[:, 5] = -torch.inf
    history, rows = random.integers(size, size=300, dtype=np.int32), np.array([8, 0, 3, 4, 5, 1], np.int32)
    spans = np.array([(0, 1, 1), (0, 40, 41), (0, 40, 42), (50, 82, 114), (200, 205, 300), (120, 140, 150)], np.int32)
    strengths = np.array([(2, 1, 1), (1.2, 0, 0), (1, 0.5, 0), (1, 0, 0.3), (0.8, -1, -0.1), (1.5, 2, 2)], np.float32)
    expected = padded.clone()
    for row, (start, reply, end), (repetition, presence, frequency) in zip(
        rows, spans, strengths.tolist(), strict=True
    ):
        text, counts = torch.from_numpy(history[start:end]).long(), np.bincount(history[reply:end], minlength=size)
        repeated = RepetitionPenaltyLogitsProcessor(repetition)(text[None], padded[None, row, :size])[0]
        expected[row, :size] = repeated - torch.from_numpy(presence * (counts > 0) + frequency * counts)
    given = padded.to(DEVICE)
    kind(DEVICE, torch.float32).penalize(given[:, :size], *on_device(history, rows, spans, strengths))
    torch.testing.assert_close(given.cpu(), expected)
