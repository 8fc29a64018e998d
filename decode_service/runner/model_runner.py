"""Runs one forward pass, from a batch on the host to logits on the device. All ranks run each pass together."""

import datetime
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, distributed

from decode_service.batch import ForwardBatch, HostLogits
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.models.interface import CausalLM
from decode_service.models.staging import stage
from decode_service.runner.cuda_graphs import CudaGraphs

_ARRAYS = ForwardBatch._fields.index("narrow")
_IDLE = datetime.timedelta(days=3650)  # A rank waits for its next batch for as long as the service has no work.


class ModelRunner:
    """Stages a batch, and runs the model on it through a CUDA graph or kernel by kernel."""

    def __init__(self, model: CausalLM, tp_group: TensorParallelGroup) -> None:
        self.model = model
        self.graphs: CudaGraphs | None = None
        self._tp_group = tp_group
        self._batches = distributed.new_group(backend="gloo", timeout=_IDLE) if tp_group.size > 1 else None

    def __call__(self, batch: ForwardBatch, sampled: Tensor | None = None) -> Tensor:
        """Compute a batch's logits, on rank 0. `sampled` has the tokens that negative ones stand for."""
        self._announce(batch)
        return self.model.compute_logits(self.forward(batch, sampled))

    def rows(self, batch: ForwardBatch) -> HostLogits:
        """Compute logits for a sampler on the host, leaving out what `batch.narrow` does not ask for."""
        self._announce(batch)
        return self.model.host_logits(self.forward(batch), batch.narrow)

    def follow(self) -> NoReturn:
        """Run each batch that rank 0 announces, for ever."""
        while True:
            distributed.broadcast(lengths := torch.empty(_ARRAYS, dtype=torch.int64), 0, self._batches)
            distributed.broadcast(joined := torch.empty(int(lengths.sum()), dtype=torch.int32), 0, self._batches)
            self.forward(ForwardBatch._make([*(part.numpy() for part in joined.split(lengths.tolist())), {}]))

    def forward(self, batch: ForwardBatch, sampled: Tensor | None = None) -> Tensor:
        """Run the model's layers, and return the hidden states of the wanted rows."""
        try:
            graph = self.graphs.fitting(batch) if self.graphs else None
            inputs, wanted = graph.stage(batch) if graph else stage(batch, self.model.pool)
            if batch.tokens.min() < 0:
                self._fill_in(inputs.tokens, sampled)
            return graph.replay().index_select(0, wanted) if graph else self.model.forward(inputs, wanted)
        except torch.OutOfMemoryError as error:
            if self._batches:
                raise RuntimeError("a rank ran out of memory, and left the others halfway through a pass") from error
            raise

    def _announce(self, batch: ForwardBatch) -> None:
        if self._batches:
            arrays = [np.asarray(array) for array in batch[:_ARRAYS]]
            for message in (np.array([len(array) for array in arrays]), np.concatenate(arrays, dtype=np.int32)):
                distributed.broadcast(torch.from_numpy(message), 0, self._batches)

    def _fill_in(self, tokens: Tensor, sampled: Tensor | None) -> None:
        """Replace placeholders with the samples of the pass before, without leaving the device."""
        if sampled is not None:
            tokens.copy_(torch.where(tokens < 0, sampled[(~tokens).clamp(min=0)], tokens).clamp(min=0))
        if self._batches:
            distributed.broadcast(tokens, 0)
