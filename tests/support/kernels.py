"""Inputs for the kernels, and the tolerance of their results."""

import numpy as np
import torch

from decode_service.kernels.interface import RowContexts
from tests.support.devices import DEVICE


def normal(kernels, *shape):
    return torch.randn(shape).to(DEVICE, kernels.dtype)


def on_device(*arrays):
    return [torch.from_numpy(array).to(DEVICE) for array in arrays]


def assert_close(actual, expected):
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}[expected.dtype]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def contexts_of(requests, padding=0):
    """Lay out requests, each its count of rows and its slots, in a page table whose spare entries are no slot."""
    width = max(len(slots) for _, slots in requests) + 3
    table, starts, positions = np.full((len(requests), width), 1 << 30), [], []
    for seat, (rows, slots) in zip(reversed(range(len(requests))), requests, strict=True):
        table[seat, : len(slots)] = slots
        starts += [seat * width] * rows
        positions += range(len(slots) - rows, len(slots))
    arrays = table.ravel(), starts + [-1] * padding, positions + [0] * padding
    return RowContexts(*(np.array(array, np.int32) for array in arrays))
