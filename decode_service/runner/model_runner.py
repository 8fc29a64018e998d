"""One forward pass, from a batch on the host to logits on the device. All ranks run each pass together."""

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
    def __init__(self, model: CausalLM, ranks: TensorParallelGroup) -> None:
        self.model = model
        self.graphs: CudaGraphs | None = None
        self._ranks = ranks
        self._batches = distributed.new_group(backend="gloo", timeout=_IDLE) if ranks.size > 1 else None

    def __call__(self, batch: ForwardBatch, drawn: Tensor | None = None) -> Tensor:
        """On rank 0, while the others `follow`. `drawn` has the tokens that negative ones stand for."""
        self._announce(batch)
        return self.model.head(self.body(batch, drawn))

    def rows(self, batch: ForwardBatch) -> HostLogits:
        """The same for a sampler on the host, which may leave out what `batch.narrow` does not ask for."""
        self._announce(batch)
        return self.model.head_rows(self.body(batch), batch.narrow)

    def follow(self) -> NoReturn:
        while True:
            distributed.broadcast(lengths := torch.empty(_ARRAYS, dtype=torch.int64), 0, self._batches)
            distributed.broadcast(joined := torch.empty(int(lengths.sum()), dtype=torch.int32), 0, self._batches)
            self.body(ForwardBatch._make([*(part.numpy() for part in joined.split(lengths.tolist())), {}]))

    def body(self, batch: ForwardBatch, drawn: Tensor | None = None) -> Tensor:
        try:
            graph = self.graphs.fitting(batch) if self.graphs else None
            inputs, wanted = graph.stage(batch) if graph else stage(batch, self.model.pool)
            if batch.tokens.min() < 0:
                self._fill_in(inputs.tokens, drawn)
            return graph.replay().index_select(0, wanted) if graph else self.model.body(inputs, wanted)
        except torch.OutOfMemoryError as error:
            if self._batches:
                raise RuntimeError("a rank ran out of memory, and left the others halfway through a pass") from error
            raise

    def _announce(self, batch: ForwardBatch) -> None:
        if self._batches:
            arrays = [np.asarray(array) for array in batch[:_ARRAYS]]
            for message in (np.array([len(array) for array in arrays]), np.concatenate(arrays, dtype=np.int32)):
                distributed.broadcast(torch.from_numpy(message), 0, self._batches)

    def _fill_in(self, tokens: Tensor, drawn: Tensor | None) -> None:
        if drawn is not None:
            tokens.copy_(torch.where(tokens < 0, drawn[(~tokens).clamp(min=0)], tokens).clamp(min=0))
        if self._batches:
            distributed.broadcast(tokens, 0)
