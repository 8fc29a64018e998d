"""Engines on the device path: on a card if there is one, and otherwise on the CPU with Triton's interpreter."""

from importlib.util import find_spec

import torch

from decode_service.config import Capacity
from decode_service.engine.engine import Engine
from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.runner.cuda_graphs import CudaGraphs, cuda_capture
from decode_service.runner.device_executor import DeviceExecutor
from tests.support.engines import as_bytes
from tests.support.interpreter import patch_once_a_launch, round_to_fp8_as_a_card_does
from tests.support.models import runner_of, with_states

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
# The interpreter computes with NumPy, which has no bfloat16, and nor has a T4.
HAS_BFLOAT16 = DEVICE.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
HALF = torch.bfloat16 if HAS_BFLOAT16 else torch.float16
if DEVICE.type == "cpu" and find_spec("triton"):
    patch_once_a_launch()
    round_to_fp8_as_a_card_does()


def capture_again(run):
    """Stand in for a CUDA graph, which sees only the tensors that it was captured with, and always fills one."""
    out = run()
    return lambda: out.copy_(run())


def device_engine(checkpoint, kernels, *, graphs=False, capacity=None, lora=None, **options):
    (_, vocabulary), capacity = checkpoint.tokenizer(), capacity or Capacity(100, 300, max_num_batched_tokens=32)
    runner = runner_of(checkpoint, len(vocabulary), capacity.slots, kernels, lora)
    capacity = with_states(runner, capacity)
    page_table = runner.allocate_page_table(capacity)
    executor = DeviceExecutor(runner, kernels, MaskPool(len(vocabulary)), capacity)
    if graphs:
        capture = cuda_capture() if DEVICE.type == "cuda" else capture_again
        runner.graphs = CudaGraphs(runner.model, page_table, capacity, capture, TensorParallelGroup())
        executor.graphs = executor.capture_graphs(runner.graphs.buckets, capture)
    ids = {text: token for token, text in enumerate(vocabulary.tokens)}

    def encode(text):
        return [ids[bytes([byte])] for byte in as_bytes(text)]

    return Engine(executor, vocabulary, capacity, encode=encode, clock=lambda: 0, **options), executor
