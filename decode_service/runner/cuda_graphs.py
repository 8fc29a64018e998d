"""Captures CUDA graphs of a model's layers, one for each bucket of rows.

A graph knows only how many rows it has. Whose they are, and whether they were prompted, sampled, forced or guessed, is
data in the page table and one buffer, which every graph reads. So a step that fits is padded and replayed.
"""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from decode_service.batch import ForwardBatch
from decode_service.config import Capacity
from decode_service.models.interface import CausalLM, ModelInputs
from decode_service.models.staging import DeviceTable, stage
from decode_service.runner.probes import assert_close, probe

Replay = Callable[[], Tensor]  # Its result holds until any graph is replayed again.
Capture = Callable[[Callable[[], Tensor]], Replay]

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)


def cuda_capture() -> Capture:
    """Make a function that captures a graph. All of its graphs share one memory pool."""
    memory = torch.cuda.graph_pool_handle()

    def capture(run: Callable[[], Tensor]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        # The process has other threads, NCCL's watchdog among them.
        with torch.cuda.graph(graph, memory, capture_error_mode="thread_local"):
            out = run()

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay

    return capture


class CudaGraph:
    """The graph for one number of rows."""

    def __init__(
        self, model: CausalLM, page_table: DeviceTable, buffer: Tensor, example: ForwardBatch, capture: Capture
    ) -> None:
        self.rows = len(example.tokens)
        self._model, self._page_table, self._buffer = model, page_table, buffer
        inputs, _ = self.stage(example)
        model.forward(inputs, None)  # Compiling a kernel cannot be captured.
        self.replay = capture(lambda: model.forward(inputs, None))

    def stage(self, batch: ForwardBatch) -> tuple[ModelInputs, Tensor]:
        """Pad a batch, and copy it to the buffer that the graph reads."""
        return stage(batch.padded(self.rows), self._model.pool, self._page_table, self._buffer)


class CudaGraphs:
    """Captures a graph for each bucket. Capturing and checking overwrite the pool's first slots."""

    def __init__(self, model: CausalLM, page_table: DeviceTable, capacity: Capacity, capture: Capture) -> None:
        self._model, self._context = model, capacity.max_model_len
        most = min(capacity.max_num_batched_tokens, capacity.slots)
        self._buckets = sorted({min(rows, most) for rows in BUCKETS})
        largest = probe(self._buckets[-1], capacity.max_model_len)
        size = sum(array.size + 4 for array in model.pool.attention_metadata(largest)) + 4 * (len(largest.tokens) + 4)
        buffer = torch.zeros(size, dtype=torch.int32, device=model.pool.kernels.device)
        # With the largest first, the others fit in its memory.
        self._graphs = [
            CudaGraph(model, page_table, buffer, probe(rows, capacity.max_model_len), capture)
            for rows in self._buckets[::-1]
        ]
        self._graphs.reverse()

    def fitting(self, batch: ForwardBatch) -> CudaGraph | None:
        """Find the smallest graph that can take a batch, if any can."""
        index = bisect_left(self._buckets, len(batch.tokens))
        return self._graphs[index] if index < len(self._graphs) else None

    def check(self) -> None:
        """Compare each graph with its kernels launched one by one, on other rows than it was captured with."""
        results = []
        for graph in self._graphs:
            batch = probe(max(graph.rows - 1, 1), min(self._context, 7), seed=1)
            expected = self._model.forward(graph.stage(batch)[0], None)
            results.append((f"the graph of {graph.rows} rows", graph.replay().clone(), expected))
        for result in results:  # Only now, since a rank that left early would leave the others waiting.
            assert_close(*result)
