"""A stand-in for a GPU, for an engine in this process. The host does all its work but launching kernels."""

import copy
import time
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import AutoTokenizer

from decode_service.batch import ForwardBatch
from decode_service.config import Capacity
from decode_service.engine.engine import Engine
from decode_service.engine.executor import ForwardPass
from decode_service.engine.sampling import Samples, SamplingBatch
from decode_service.engine.scheduling.overlap import OverlapPolicy
from decode_service.engine.structured.grammar import plain_encoder
from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.layers.kv_pool import Heads, KVPool
from decode_service.models.staging import DeviceTable, stage
from decode_service.runner.device_executor import DeviceExecutor
from guiderail_shared import Vocabulary

_FREE_ROWS = 200  # About what a large card computes in the time that it takes to read the weights.
_CPU = torch.device("cpu")


class StandIn:
    """An executor that writes known replies, and takes `latency` seconds for a pass.

    It knows a request by the token at the position `tag`, which is the index of its text: its prompt and its reply.
    """

    def __init__(self, capacity: Capacity, tokens: int, texts: Sequence[list[int]], tag: int, latency: float) -> None:
        self.masks = MaskPool(tokens, capacity.max_num_batched_tokens)
        self.busy = self.own_seconds = 0.0  # Its passes' time, and the processor time that following the texts took.
        self._latency, self._tag, self._free_at = latency, tag, 0.0
        self._texts = np.zeros((len(texts), capacity.max_model_len + 1), np.int32)
        for row, text in zip(self._texts, texts, strict=True):
            row[: len(text)] = text[: len(row)]
        self._pool = KVPool(TritonKernels(_CPU, torch.bfloat16))
        self._pool.add_layer(Heads(32, 8, 128))
        self._page_table = DeviceTable(int(np.prod(capacity.page_table_shape)), _CPU)
        self._buffer, self._stored = torch.zeros(1 << 20, dtype=torch.int32), np.zeros(capacity.slots, np.int32)
        self._executor = DeviceExecutor(cast(Any, self._run), cast(Any, _Sampler), self.masks, capacity)

    def launch(self, batch: ForwardBatch) -> ForwardPass:
        launched = self._executor.launch(batch)
        self._free_at, self.busy = max(self._free_at, time.perf_counter()) + self._latency, self.busy + self._latency
        return _Pass(launched, self._free_at)

    def _run(self, batch: ForwardBatch, _sampled: Tensor | None) -> Tensor:
        """Stage a batch. In place of logits, each row gets the token that comes next."""
        stage(batch, self._pool, self._page_table, self._buffer)
        start = time.thread_time()
        self._stored[batch.slots] = batch.tokens
        texts = self._stored[batch.context[batch.starts[batch.wanted] + self._tag]]
        tokens = torch.from_numpy(self._texts[texts, batch.positions[batch.wanted] + 1].astype(np.float32)[:, None])
        self.own_seconds += time.thread_time() - start
        return tokens


class _Sampler:
    device = _CPU

    @staticmethod
    def penalize(*_: Tensor) -> None:
        """Leave the tokens that stand in for logits as they are."""

    @staticmethod
    def sample(logits: Tensor, *_: Tensor) -> Tensor:
        return logits.T.int().expand(3, -1)


class _Pass:
    def __init__(self, launched: ForwardPass, done_at: float) -> None:
        self._launched, self._done_at = launched, done_at

    def sample(self, batch: SamplingBatch) -> None:
        self._launched.sample(batch)

    def wait(self) -> Samples:
        while time.perf_counter() < self._done_at:  # As CUDA does. A sleep would overshoot.
            pass
        return self._launched.wait()


class Model:
    """A real tokenizer, for engines on a stand-in."""

    def __init__(self) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        self.vocabulary = Vocabulary.from_tokenizer(self.tokenizer)
        self._encode = plain_encoder(copy.deepcopy(self.tokenizer.backend_tokenizer))

    def engine(self, device: StandIn, capacity: Capacity, *, jumps: bool, drafts: bool, overlaps: bool) -> Engine:
        return Engine(
            device,
            self.vocabulary,
            capacity,
            encode=self._encode if jumps else None,
            free_rows=_FREE_ROWS if drafts else 0,
            overlap=OverlapPolicy() if overlaps else None,
        )
