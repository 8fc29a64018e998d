"""The device's samplers against the host's, which sorts, and sums in float64."""

import numpy as np
import pytest
import torch

from decode_service.kernels.cpu import sampling as on_host
from decode_service.kernels.gpu import cutoffs, sampling
from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.kernels.interface import NO_TOKEN
from decode_service.kernels.reference import TorchKernels
from tests.support.devices import DEVICE, HALF
from tests.support.kernels import on_device

pytestmark = pytest.mark.usefixtures("poisoned")
BFLOAT16 = HALF if DEVICE.type == "cuda" else torch.bfloat16  # The interpreter can convert it, and no more is needed.


def compare(kind, logits, dtype, allowed, mask_rows, settings):
    """Sample from the first columns of a tensor, as the head hands them over, and judge every token."""
    (rows, size), masks = logits.shape, np.packbits(allowed, 1, "little").view(np.uint32)
    given = torch.empty(rows, size + -size % 8, dtype=dtype, device=DEVICE)[:, :size].copy_(torch.from_numpy(logits))
    logits, settings = given.float().cpu().numpy().copy(), np.array(settings, np.float32)
    drawn = kind(DEVICE, dtype).sample(given, *on_device(masks.view(np.int32), mask_rows, settings)).T.tolist()
    np.testing.assert_array_equal(given.float().cpu(), logits)
    for (token, ending, wish), row, (index, second), (temperature, top_k, top_p, min_p, noise) in zip(
        drawn, logits, mask_rows, settings.tolist(), strict=True
    ):
        if (row < np.inf).all():
            assert (ending, wish) == (NO_TOKEN if second < 0 else on_host.likeliest(row, masks[second]), row.argmax())
        # A draw that is this close to a boundary may fall on either side.
        low, high = (
            on_host.sample(row.copy(), None if index < 0 else masks[index], temperature, int(top_k), top_p, min_p, near)
            for near in (max(noise - 1e-5, 0), min(noise + 1e-5, 1 - 1e-15))
        )
        assert low <= token <= high and (token == NO_TOKEN or index < 0 or allowed[index, token])


@pytest.mark.parametrize("kind", [TritonKernels, TorchKernels])
@pytest.mark.parametrize(
    ("size", "dtype"), [(1, torch.float32), (257, torch.float32), (1500, BFLOAT16), (704, torch.float16)]
)
def test_any_settings_and_masks_give_the_hosts_tokens(kind, size, dtype, monkeypatch):
    monkeypatch.setattr(sampling, "_PIECE", 16)
    monkeypatch.setattr(sampling, "_TURN", 32)
    random, rows = np.random.default_rng(size), 24
    logits = random.normal(random.choice([-20, 0, 20], (rows, 1)), 3, size=(rows, size))
    logits[::2] = logits[::2].round()  # Ties.
    logits[1, -1], logits[3, 0], logits[5, :-1] = np.nan, np.inf, -np.inf
    allowed = random.random((4, size + -size % 32)) < np.array([[0], [0.02], [0.5], [1]])
    choices = (
        [0, 0.3, 1, 50],
        [0, 0, 1, 7, 100, 9999],
        [1, 1, 0, 0.3, 0.9],
        [0, 0, 0.05, 1],
        [0, 1 - 2**-24, *random.random(9)],
    )
    settings = [[random.choice(one) for one in choices] for _ in range(rows)]
    compare(kind, logits, dtype, allowed, random.integers(-1, 4, (rows, 2), np.int32), settings)


@pytest.mark.parametrize("dtype", [torch.float32, BFLOAT16])
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.9), (40, 1), (40, 0.8)])
def test_a_cut_off_falls_on_the_exact_token(dtype, top_k, top_p):
    """The logits fall with the id, so the last draw is the last token kept, and the likeliest share their groups."""
    logits = -np.sort(-np.random.default_rng(0).normal([[0], [-1.5]], [[3], [1]], (2, 3000)))
    settings = [(1, top_k, top_p, 0, 1 - 2**-24)] * 2
    compare(TritonKernels, logits, dtype, np.ones((1, 3008), bool), np.full((2, 2), -1, np.int32), settings)


@pytest.mark.skipif(DEVICE.type == "cuda", reason="only the interpreter lets a test count a kernel's reads")
@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.9), (50, 1)])
def test_a_cut_off_reads_a_small_part_of_a_full_vocabulary_again(top_k, top_p, monkeypatch):
    size, turns, turn = 128_256, [], cutoffs._turn
    monkeypatch.setattr(cutoffs, "_turn", lambda *given: turns.append(1) or turn(*given))
    logits, settings = np.random.default_rng(0).normal(scale=3, size=(1, size)), [(0.6, top_k, top_p, 0, 0.7)]
    compare(TritonKernels, logits, torch.float16, np.ones((1, size), bool), np.zeros((1, 2), np.int32), settings)
    assert 0 < len(turns) * sampling._TURN * 32 < size
