"""The recurrent kernels against torch's, which the families' tests compare with transformers."""

import pytest
import torch

from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.kernels.cpu.backend import NumbaKernels
from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.kernels.reference import TorchKernels
from decode_service.runner.probes import _recurrent_results, assert_close
from tests.support.devices import DEVICE, HALF

pytestmark = pytest.mark.usefixtures("poisoned")


def assert_same(kernels, hidden, taps, state):
    def results(own):
        random = torch.Generator().manual_seed(0)

        def normal(*shape, dtype=kernels.activation_dtype):
            return torch.randn(shape, generator=random).to(kernels.device, dtype)

        return _recurrent_results(own, ModelDimensions(1, hidden, 0, 1, 1, 1, 0, taps=taps, state=state), normal)

    ours = results(kernels)
    for name, expected in results(TorchKernels(kernels.device, kernels.activation_dtype)).items():
        assert_close(name, ours[name], expected)


@pytest.mark.parametrize(("hidden", "taps", "state"), [(0, 4, (128, 128)), (0, 2, (5, 19)), (2_100, 7, (0, 0))])
def test_the_cpus(hidden, taps, state):
    assert_same(NumbaKernels(), hidden, taps, state)


@pytest.mark.parametrize(("dtype", "hidden", "taps", "state"), [(HALF, 0, 4, (16, 8)), (torch.float32, 130, 7, (0, 0))])
def test_tritons(dtype, hidden, taps, state):
    assert_same(TritonKernels(DEVICE, dtype), hidden, taps, state)
