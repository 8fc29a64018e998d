"""A program for one of two ranks on gloo, each of which in turn fails at every point of a pass.

It takes a checkpoint's folder. It ends well if the ranks failed together each time, and could still compute what one
rank does.
"""

from itertools import count, product

import numpy as np
import pytest
import torch

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import Capacity
from decode_service.kernels.reference import TorchKernels
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.models.registry import load_model
from decode_service.runner import cuda_graphs
from decode_service.runner.model_runner import ModelRunner
from decode_service.runner.probes import probe
from tests.support.devices import capture_again
from tests.support.models import TOKENS, runner_of
from tests.support.ranks import join_ranks

CPU, CAPACITY = torch.device("cpu"), Capacity(16, 16, max_num_seqs=1, max_num_batched_tokens=8)


class Failing(TorchKernels):
    """Raises `error` in the call for which `left` has come down to 0."""

    left, error = -1, None

    def _count(self):
        self.left -= 1
        if self.left == -1:
            raise self.error

    def attention_metadata(self, *given):
        self._count()
        return super().attention_metadata(*given)

    def add_and_normalize(self, *given):
        self._count()
        return super().add_and_normalize(*given)


def main(rank, folder):
    checkpoint, kernels = Checkpoint.find(folder), Failing(CPU, torch.float32)
    batch, sampled = probe(5, 5, wanted=3), torch.tensor([3], dtype=torch.int32)
    batch.tokens[1] = 3
    expected = runner_of(checkpoint, TOKENS, 16, TorchKernels(CPU, torch.float32)).forward(batch)
    batch.tokens[1] = ~0
    for overlaps, victim in product((False, True), (0, 1)):
        group = TensorParallelGroup(rank, 2, overlaps)
        runner = ModelRunner(load_model(checkpoint, TOKENS, kernels, group), group)
        runner.model.pool.allocate(16)
        page_table = runner.allocate_page_table(CAPACITY)

        def run(own=batch, runner=runner):
            return runner.forward(own._replace(tokens=own.tokens.copy()), None if rank else sampled)

        def fail(call, error, is_victim=rank == victim):
            kernels.left, kernels.error = call if is_victim else -1, error

        for own in (batch, batch._replace(wanted=np.zeros(0, np.int32))):
            for call in count():
                fail(call, torch.OutOfMemoryError("CUDA out of memory"))
                try:
                    run(own)
                except MemoryError as error:
                    assert str(error) == f"rank {victim} ran out of memory"
                else:
                    break
            assert call >= 4
        fail(2, ZeroDivisionError())
        with pytest.raises(ZeroDivisionError if rank == victim else RuntimeError):
            run()

        cuda_graphs.BUCKETS = (8,)
        fail(3, ZeroDivisionError())
        with pytest.raises(ZeroDivisionError if rank == victim else RuntimeError):
            cuda_graphs.CudaGraphs(runner.model, page_table, CAPACITY, capture_again, group)
        torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-4)

        runner.graphs = cuda_graphs.CudaGraphs(runner.model, page_table, CAPACITY, capture_again, group)
        runner.graphs.fitting(batch).check(probe(8, 8, seed=1))  # These kernels leave padding undefined.
        fail(0, torch.OutOfMemoryError("CUDA out of memory"))
        with pytest.raises(MemoryError):
            run()
        torch.testing.assert_close(run()[:3], expected, atol=1e-4, rtol=1e-4)

    # As in service, where rank 1 follows until rank 0 has gone.
    fail(0, torch.OutOfMemoryError("CUDA out of memory"))
    if rank:
        with pytest.raises(RuntimeError, match=r"closed by peer|reset by peer"):
            runner.follow()
    else:
        with pytest.raises(MemoryError, match="rank 1"):
            runner.hidden_states(batch, sampled)
        torch.testing.assert_close(runner.hidden_states(batch, sampled), expected, atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    main(*join_ranks())
