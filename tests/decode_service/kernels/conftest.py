import pytest
import torch

from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.kernels.reference import TorchKernels
from tests.support.devices import DEVICE, HALF


@pytest.fixture
def poisoned():
    """In this mode, torch fills what `empty` returns with NaN, or with the greatest integer."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["float32", "half"])
def pair(request):
    dtype = HALF if request.param == "half" else torch.float32
    return TritonKernels(DEVICE, dtype), TorchKernels(DEVICE, dtype)
