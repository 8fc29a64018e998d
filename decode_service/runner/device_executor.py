"""Queues passes on a device, and waits for it once in each. Only tokens and their scores come back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from decode_service.batch import ForwardBatch
from decode_service.engine.sampling import GREEDY, SampleResult, SamplingRow
from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.kernels.interface import DeviceKernels
from decode_service.models.staging import download, upload
from decode_service.runner.model_runner import ModelRunner
from decode_service.runner.penalties import apply_penalties
from guiderail_shared.jit import Ints

_UNWANTED = SamplingRow(None, None, GREEDY)


class DeviceExecutor:
    """Runs and samples passes on a device. It mirrors the mask pool there, and copies each mask once."""

    def __init__(self, runner: ModelRunner, kernels: DeviceKernels, masks: MaskPool) -> None:
        self.masks = masks
        self.uploaded_masks = 0
        self._runner, self._kernels = runner, kernels
        self._words = torch.zeros(masks.words.shape, dtype=torch.int32, device=kernels.device)
        self._serials = np.zeros_like(masks.serials)
        self._tokens: Tensor | None = None  # Of the last pass.

    def launch(self, batch: ForwardBatch) -> "_DevicePass":
        with _as_memory_error():
            return _DevicePass(self, self._runner(batch, self._tokens))

    def sample(self, logits: Tensor, specs: Sequence[SamplingRow]) -> Tensor:
        """Return the sample, the ending and the wish of each row, as `[3, row]`. Overwrites `logits`."""
        rows = mask_rows(self.masks, specs)
        self._mirror(rows[rows >= 0])
        if adjusted := {row: spec.adjustments for row, spec in enumerate(specs) if spec.adjustments}:
            apply_penalties(logits, adjusted)
        indexes, settings = upload([rows, np.array([spec.settings for spec in specs], np.float32)], logits.device)
        sampled = self._kernels.sample(logits, self._words, indexes, settings)
        self._tokens = sampled[0]
        return sampled

    def _mirror(self, rows: Ints) -> None:
        if len(new := np.unique(rows[self._serials[rows] != self.masks.serials[rows]])):
            indexes, words = upload([new, self.masks.words[new]], self._words.device)
            self._words[indexes] = words
            self._serials[new] = self.masks.serials[new]
            self.uploaded_masks += len(new)


class _DevicePass:
    def __init__(self, executor: DeviceExecutor, logits: Tensor) -> None:
        self._executor, self._logits = executor, logits
        self._done = torch.cuda.Event() if logits.is_cuda else None
        self._downloads: list[Tensor] = []
        self._scored: dict[int, SamplingRow] = {}
        self._results: list[SampleResult] = []

    def sample(self, specs: Sequence[SamplingRow | None]) -> None:
        if specs:
            with _as_memory_error():
                self._downloads = [download(one) for one in self._sample([spec or _UNWANTED for spec in specs])]
        del self._logits
        if self._done:
            self._done.record()

    def wait(self) -> None:
        if self._done:
            self._done.synchronize()
        (tokens, *others), *scores = [result.tolist() for result in self._downloads] or [[[]]]
        self._results = list(map(SampleResult, tokens, *others))
        for (row, spec), (known, rank, top, ids) in zip(self._scored.items(), zip(*scores, strict=True), strict=True):
            logprobs = dict(zip((tokens[row], spec.expected), known, strict=True))
            alternatives = tuple(zip(ids, top, strict=True))[: spec.alternatives]
            self._results[row] = self._results[row]._replace(logprobs=logprobs, alternatives=alternatives, rank=rank)

    def result(self, row: int) -> SampleResult:
        return self._results[row]

    def _sample(self, specs: list[SamplingRow]) -> list[Tensor]:
        """Return the tokens; and for scored rows, two log-probabilities, the second's rank, the best and their ids."""
        self._scored = {row: spec for row, spec in enumerate(specs) if spec.alternatives is not None}
        if not self._scored:
            return [self._executor.sample(self._logits, specs)]
        arrays = [
            np.array(values, np.int32) for values in ([*self._scored], [d.expected for d in self._scored.values()])
        ]
        rows, expected = upload(arrays, self._logits.device)
        logprobs = self._logits[rows].log_softmax(1)
        tokens = self._executor.sample(self._logits, specs)
        known = logprobs.gather(1, torch.stack([tokens[0, rows].clamp(min=0), expected], 1).long())
        most = max(spec.alternatives or 0 for spec in self._scored.values())
        return [tokens, known, 1 + (logprobs > known[:, 1:]).sum(1), *logprobs.topk(min(most, logprobs.shape[1]))]


def mask_rows(pool: MaskPool, specs: Sequence[SamplingRow]) -> Ints:
    """Find the pool's rows for each sampled row's mask and endings, or -1 where it has none."""
    return np.array([[pool.index(one) if one else -1 for one in (spec.mask, spec.endings)] for spec in specs], np.int32)


@contextmanager
def _as_memory_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None
