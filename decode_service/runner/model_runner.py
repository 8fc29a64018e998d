"""Runs one forward pass, from a batch on the host to logits on the device. All ranks run each pass together."""

import datetime
from contextlib import suppress
from math import prod
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, distributed

from decode_service.batch import ForwardBatch, HostLogits
from decode_service.config import Capacity
from decode_service.engine.arrays import lazy_zeros
from decode_service.layers.lora import LoraSlots
from decode_service.layers.parallel import AllReduce, RankOutOfMemoryError, TensorParallelGroup
from decode_service.models.interface import CausalLM
from decode_service.models.staging import DeviceTable, stage
from decode_service.runner.cuda_graphs import CudaGraphs

_HEADER = len(ForwardBatch._fields)  # The size of the page table, and the lengths of the arrays that follow.
_IDLE = datetime.timedelta(days=3650)  # A rank waits for its next batch for as long as the service has no work.


class ModelRunner:
    """Stages a batch, and runs the model on it through a CUDA graph or kernel by kernel."""

    def __init__(self, model: CausalLM, tp_group: TensorParallelGroup, lora: LoraSlots | None = None) -> None:
        self.model, self.lora = model, lora
        self.page_table: DeviceTable | None = None  # Kernels on the host read the engine's own.
        self.graphs: CudaGraphs | None = None
        self._tp_group = tp_group
        self._batches = distributed.new_group(backend="gloo", timeout=_IDLE) if tp_group.size > 1 else None

    def allocate_page_table(self, capacity: Capacity) -> DeviceTable:
        """Keep a page table on the device, with room for the engine's and for that of any batch made up at start-up."""
        size = max(prod(capacity.page_table_shape), capacity.max_num_batched_tokens)
        self.page_table = DeviceTable(size, self.model.pool.kernels.device)
        return self.page_table

    def __call__(self, batch: ForwardBatch, sampled: Tensor | None = None) -> Tensor:
        """Compute a batch's logits, on rank 0. `sampled` has the tokens that negative ones stand for."""
        return self.model.compute_logits(self.hidden_states(batch, sampled))

    def hidden_states(self, batch: ForwardBatch, sampled: Tensor | None = None) -> Tensor:
        """Have all ranks run a batch, as far as the output layer."""
        self._announce(batch)
        return self.forward(batch, sampled)

    def rows(self, batch: ForwardBatch) -> HostLogits:
        """Compute logits for a sampler on the host, leaving out what `batch.narrow` does not ask for."""
        return self.model.host_logits(self.hidden_states(batch), batch.narrow)

    def follow(self) -> NoReturn:
        """Run each batch that rank 0 announces, for ever."""
        context = np.zeros(0, np.int32)
        while True:
            distributed.broadcast(header := torch.empty(_HEADER, dtype=torch.int64), 0, self._batches)
            size, *lengths = header.tolist()
            distributed.broadcast(joined := torch.empty(sum(lengths), dtype=torch.int32), 0, self._batches)
            tokens, positions, slots, starts, values, changed, *rest = (part.numpy() for part in joined.split(lengths))
            context = context if len(context) == size else lazy_zeros((size,), np.int32)
            context[changed] = values
            with suppress(RankOutOfMemoryError):  # Rank 0 has it too, and will send a smaller batch.
                self.forward(ForwardBatch(tokens, positions, slots, starts, context, changed, *rest))

    def forward(self, batch: ForwardBatch, sampled: Tensor | None = None) -> Tensor:
        """Run the model's layers, and return the hidden states of the wanted rows. The ranks fail together."""
        graph, has_placeholders = self.graphs.fitting(batch) if self.graphs else None, batch.tokens.min() < 0
        sums = []
        if self._batches:
            rows, count = (graph.rows, graph.rows) if graph else (len(batch.tokens), len(batch.wanted))
            sums = [AllReduce(rows, torch.int32)] * bool(has_placeholders) + self.model.all_reduces(rows, count)
        with self._tp_group.together(sums):
            if self.lora:
                self.lora.hold(batch.resident)
            inputs, wanted = graph.stage(batch) if graph else stage(batch, self.model.pool, self.page_table)
            if has_placeholders:
                self._fill_in(inputs.tokens, sampled)
            hidden = graph.replay() if graph else self.model.forward(inputs, wanted)
        # The sums of a replay are not counted, so nothing that can fail may follow it in that block.
        return hidden.index_select(0, wanted) if graph and not self._tp_group.rank else hidden

    def _announce(self, batch: ForwardBatch) -> None:
        """Send a batch to the other ranks, with only the changes to its page table."""
        if self._batches:
            arrays = batch._replace(context=batch.context[batch.changed])[:-1]
            for message in (np.array([len(batch.context), *map(len, arrays)]), np.concatenate(arrays, dtype=np.int32)):
                distributed.broadcast(torch.from_numpy(message), 0, self._batches)

    def _fill_in(self, tokens: Tensor, sampled: Tensor | None) -> None:
        """Replace placeholders with the samples of the pass before, without leaving the device."""
        if sampled is not None:
            tokens.copy_(torch.where(tokens < 0, sampled[(~tokens).clamp(min=0)], tokens).clamp(min=0))
        if self._batches:  # As a sum, to which only rank 0 adds.
            self._tp_group.start_all_reduce(tokens.zero_() if self._tp_group.rank else tokens)()
