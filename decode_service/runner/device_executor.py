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
    """It mirrors the mask pool on the device, where a row is written only when its mask is new."""

    def __init__(self, forward: ModelRunner, kernels: DeviceKernels, masks: MaskPool) -> None:
        self.masks = masks
        self.uploaded_masks = 0
        self._forward, self._kernels = forward, kernels
        self._words = torch.zeros(masks.words.shape, dtype=torch.int32, device=kernels.device)
        self._serials = np.zeros_like(masks.serials)
        self._tokens: Tensor | None = None  # Of the last pass.

    def launch(self, batch: ForwardBatch) -> "_DevicePass":
        with _as_memory_error():
            return _DevicePass(self, self._forward(batch, self._tokens))

    def sample(self, logits: Tensor, draws: Sequence[SamplingRow]) -> Tensor:
        """The sample, the ending and the wish of each row, as `[3, row]`. Overwrites `logits`."""
        rows = mask_rows(self.masks, draws)
        self._mirror(rows[rows >= 0])
        if adjusted := {row: draw.adjustments for row, draw in enumerate(draws) if draw.adjustments}:
            apply_penalties(logits, adjusted)
        indexes, settings = upload([rows, np.array([draw.settings for draw in draws], np.float32)], logits.device)
        drawn = self._kernels.sample(logits, self._words, indexes, settings)
        self._tokens = drawn[0]
        return drawn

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
        self._results: list[Tensor] = []
        self._scored: dict[int, SamplingRow] = {}
        self._outcomes: list[SampleResult] = []

    def draw(self, draws: Sequence[SamplingRow | None]) -> None:
        if draws:
            with _as_memory_error():
                self._results = [download(one) for one in self._sample([draw or _UNWANTED for draw in draws])]
        del self._logits
        if self._done:
            self._done.record()

    def wait(self) -> None:
        if self._done:
            self._done.synchronize()
        (tokens, *others), *scores = [result.tolist() for result in self._results] or [[[]]]
        self._outcomes = list(map(SampleResult, tokens, *others))
        for (row, draw), (known, rank, top, ids) in zip(self._scored.items(), zip(*scores, strict=True), strict=True):
            logprobs = dict(zip((tokens[row], draw.expected), known, strict=True))
            alternatives = tuple(zip(ids, top, strict=True))[: draw.alternatives]
            self._outcomes[row] = self._outcomes[row]._replace(logprobs=logprobs, alternatives=alternatives, rank=rank)

    def outcome(self, row: int) -> SampleResult:
        return self._outcomes[row]

    def _sample(self, draws: list[SamplingRow]) -> list[Tensor]:
        """The tokens; and for the scored rows, two log-probabilities, the second's rank, the best, and their tokens."""
        self._scored = {row: draw for row, draw in enumerate(draws) if draw.alternatives is not None}
        if not self._scored:
            return [self._executor.sample(self._logits, draws)]
        arrays = [
            np.array(values, np.int32) for values in ([*self._scored], [d.expected for d in self._scored.values()])
        ]
        rows, expected = upload(arrays, self._logits.device)
        logprobs = self._logits[rows].log_softmax(1)
        tokens = self._executor.sample(self._logits, draws)
        known = logprobs.gather(1, torch.stack([tokens[0, rows].clamp(min=0), expected], 1).long())
        most = max(draw.alternatives or 0 for draw in self._scored.values())
        return [tokens, known, 1 + (logprobs > known[:, 1:]).sum(1), *logprobs.topk(min(most, logprobs.shape[1]))]


def mask_rows(pool: MaskPool, draws: Sequence[SamplingRow]) -> Ints:
    """For each draw, the pool's rows for its mask and its endings, or -1."""
    return np.array([[pool.index(one) if one else -1 for one in (draw.mask, draw.endings)] for draw in draws], np.int32)


@contextmanager
def _as_memory_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None
