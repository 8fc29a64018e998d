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
from decode_service.layers.inputs import ModelInputs
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.models.interface import CausalLM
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
        self,
        model: CausalLM,
        page_table: DeviceTable,
        buffer: Tensor,
        example: ForwardBatch,
        capture: Capture,
        tp_group: TensorParallelGroup,
    ) -> None:
        self.rows = len(example.tokens)
        self._model, self._page_table, self._buffer, self._tp_group = model, page_table, buffer, tp_group
        inputs, _ = self._run_singly(example)  # Compiling a kernel cannot be captured.
        with tp_group.together():
            self.replay = capture(lambda: model.forward(inputs, None))

    def stage(self, batch: ForwardBatch) -> tuple[ModelInputs, Tensor]:
        """Pad a batch, and copy it to the buffer that the graph reads."""
        return stage(batch.padded(self.rows), self._model.pool, self._page_table, self._buffer)

    def check(self, batch: ForwardBatch) -> None:
        """Compare the graph with its kernels launched one by one."""
        _, expected = self._run_singly(batch)
        with self._tp_group.together(self._model.all_reduces(self.rows, self.rows)):
            actual = self.replay()
        with self._tp_group.together():
            assert_close(f"the graph of {self.rows} rows", actual, expected)

    def _run_singly(self, batch: ForwardBatch) -> tuple[ModelInputs, Tensor]:
        with self._tp_group.together(self._model.all_reduces(self.rows, self.rows)):
            inputs, _ = self.stage(batch)
            return inputs, self._model.forward(inputs, None)


class CudaGraphs:
    """Captures a graph for each bucket. Capturing and checking overwrite the pool's first slots."""

    def __init__(
        self,
        model: CausalLM,
        page_table: DeviceTable,
        capacity: Capacity,
        capture: Capture,
        tp_group: TensorParallelGroup,
    ) -> None:
        self.capture, self._context = capture, capacity.max_model_len
        most = min(capacity.max_num_batched_tokens, capacity.slots)
        self.buckets = sorted({min(rows, most) for rows in BUCKETS})
        largest = probe(self.buckets[-1], capacity.max_model_len)
        scans, _ = model.pool.states.metadata(largest, is_padded=True)
        size = sum(array.size + 4 for array in model.pool.attention_metadata(largest) + scans) + 5 * (
            len(largest.tokens) + 4
        )
        with tp_group.together():
            buffer = torch.zeros(size, dtype=torch.int32, device=model.pool.kernels.device)
        # With the largest first, the others fit in its memory.
        self._graphs = [
            CudaGraph(model, page_table, buffer, probe(rows, capacity.max_model_len), capture, tp_group)
            for rows in self.buckets[::-1]
        ]
        self._graphs.reverse()

    def fitting(self, batch: ForwardBatch) -> CudaGraph | None:
        """Find the smallest graph that can take a batch, if any can."""
        index = bisect_left(self.buckets, len(batch.tokens))
        return self._graphs[index] if index < len(self._graphs) else None

    def check(self) -> None:
        """Check each graph on other rows than it was captured with."""
        for graph in self._graphs:
            graph.check(probe(max(graph.rows - 1, 1), min(self._context, 7), seed=1))
