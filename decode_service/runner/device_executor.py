"""Queues passes on a device, and waits for it once in each. Only tokens and their scores come back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor

from decode_service.batch import ForwardBatch
from decode_service.config import Capacity
from decode_service.engine.sampling import Samples, SamplingBatch, Scores
from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.kernels.interface import DeviceKernels
from decode_service.models.staging import DeviceTable, download, upload
from decode_service.runner.cuda_graphs import Capture
from decode_service.runner.logits import apply_biases, in_float32
from decode_service.runner.model_runner import ModelRunner
from decode_service.runner.probes import probe
from decode_service.runner.sampling_graphs import SamplingGraphs
from guiderail_shared.jit import Ints

_NO_TOKENS = torch.empty(3, 0, dtype=torch.int32)


class DeviceExecutor:
    """Runs and samples passes on a device. It mirrors the mask pool there, and the tokens that penalties read."""

    def __init__(self, runner: ModelRunner, kernels: DeviceKernels, masks: MaskPool, capacity: Capacity) -> None:
        self.masks = masks
        self.uploaded_masks = 0
        self._runner, self._kernels = runner, kernels
        self._words = torch.zeros(masks.words.shape, dtype=torch.int32, device=kernels.device)
        self._serials = np.zeros_like(masks.serials)
        self._history = DeviceTable(prod(capacity.page_table_shape), kernels.device)
        self._tokens: Tensor | None = None  # Of the last pass.
        self.graphs: SamplingGraphs | None = None

    def capture_graphs(self, buckets: list[int], capture: Capture) -> SamplingGraphs:
        """Capture the output layer and the sampler, and check the graphs. It overwrites the pool's first slot."""

        def sampler(hidden: Tensor, masks: Tensor, settings: Tensor) -> Tensor:
            return self._kernels.sample(self._runner.model.compute_logits(hidden), self._words, masks, settings)

        graphs = SamplingGraphs(sampler, self._runner.hidden_states(probe(1, 1)), buckets, capture)
        graphs.check()
        return graphs

    def launch(self, batch: ForwardBatch) -> "_DevicePass":
        with _as_memory_error():
            if self.graphs and len(batch.wanted) <= self.graphs.most_rows:
                hidden = self._runner.hidden_states(batch, self._tokens)
                return _DevicePass(partial(self._sample_hidden, hidden), hidden.is_cuda)
            logits = self._runner(batch, self._tokens)
            return _DevicePass(partial(self._sample_logits, logits), logits.is_cuda)

    def _sample_hidden(self, hidden: Tensor, batch: SamplingBatch, scored: Ints) -> list[Tensor]:
        """Sample from hidden states, in one graph unless something else needs the logits."""
        if not self.graphs or len(scored) or batch.penalties or batch.biases:
            return self._sample_logits(self._runner.model.compute_logits(hidden), batch, scored)
        self._mirror_masks()
        tokens = self.graphs.sample(hidden, batch.masks, batch.settings).contiguous()
        self._tokens = tokens[0]
        return [tokens]

    def _sample_logits(self, logits: Tensor, batch: SamplingBatch, scored: Ints) -> list[Tensor]:
        """Return the tokens; and for scored rows, two log-probabilities, the second's rank, the best and their ids."""
        if not len(scored):
            return [self._draw(logits, batch)]
        rows, expected = upload([scored, batch.rows["expected"][scored].astype(np.int32)], logits.device)
        logprobs = logits[rows].float().log_softmax(1)
        tokens = self._draw(logits, batch)
        known = logprobs.gather(1, torch.stack([tokens[0, rows], expected], 1).clamp(min=0).long())
        most = int(batch.rows["alternatives"].max())
        return [tokens, known, 1 + (logprobs > known[:, 1:]).sum(1), *logprobs.topk(min(most, logprobs.shape[1]))]

    def _draw(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        """Return the sample, the ending and the wish of each row, as `[3, row]`. May overwrite `logits`."""
        self._mirror_masks()
        if penalties := batch.penalties:
            history = self._history.update(penalties.history, penalties.changed)
            arrays = upload([penalties.rows, penalties.spans, penalties.strengths], logits.device)
            self._kernels.penalize(logits := in_float32(logits), history, *arrays)
        if batch.biases:
            apply_biases(logits := in_float32(logits), batch.biases)
        sampled = self._kernels.sample(logits, self._words, *upload([batch.masks, batch.settings], logits.device))
        self._tokens = sampled[0]
        return sampled

    def _mirror_masks(self) -> None:
        if len(new := np.flatnonzero(self._serials != self.masks.serials)):
            indexes, words = upload([new.astype(np.int32), self.masks.words[new]], self._words.device)
            self._words[indexes] = words
            self._serials[new] = self.masks.serials[new]
            self.uploaded_masks += len(new)


class _DevicePass:
    def __init__(self, sample: Callable[[SamplingBatch, Ints], list[Tensor]], is_on_card: bool) -> None:
        self._sample = sample
        self._done = torch.cuda.Event() if is_on_card else None
        self._downloads = [_NO_TOKENS]

    def sample(self, batch: SamplingBatch) -> None:
        self._rows, self._scored = batch.rows, np.flatnonzero(batch.rows["alternatives"] >= 0).astype(np.int32)
        if len(batch.rows):
            with _as_memory_error():
                self._downloads = [download(one) for one in self._sample(batch, self._scored)]
        del self._sample  # It holds the logits.
        if self._done:
            self._done.record()

    def wait(self) -> Samples:
        if self._done:
            self._done.synchronize()
        tokens, columns = self._downloads[0].numpy(), [column.tolist() for column in self._downloads[1:]]
        scores = {}
        for row, known, rank, top, ids in zip(self._scored.tolist(), *columns, strict=True):
            logprobs = dict(zip((tokens.item(0, row), int(self._rows[row]["expected"])), known, strict=True))
            scores[row] = Scores(logprobs, tuple(zip(ids, top, strict=True))[: self._rows[row]["alternatives"]], rank)
        return Samples(tokens, scores)


@contextmanager
def _as_memory_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None
