"""Runs passes in this thread. Nothing is gained by starting early here, so each piece of work waits until it is needed.

A pass thus knows its masks before it computes logits, and a row behind a wrong guess is never sampled.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from decode_service.batch import ForwardBatch, HostLogits
from decode_service.engine.sampling import SampleResult, SamplingRow
from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.kernels.cpu import sampling
from decode_service.kernels.interface import NO_TOKEN
from decode_service.runner.penalties import apply_penalties
from guiderail_shared.jit import Bits, Floats, Ints
from guiderail_shared.masks import walk
from guiderail_shared.masks.builder import Mask

_FEW = 30  # One token in so many is cheaper to score alone than all are together.
_NO_TOKENS: Ints = np.zeros(0, np.int32)


class HostExecutor:
    def __init__(self, model: Callable[[ForwardBatch], HostLogits], masks: MaskPool) -> None:
        self.masks = masks
        self._model = model
        self._last: _HostPass | None = None

    def launch(self, batch: ForwardBatch) -> "_HostPass":
        for row in np.flatnonzero(batch.tokens < 0):
            assert self._last
            batch.tokens[row] = max(self._last.outcome(~int(batch.tokens[row])).token, 0)
        self._last = _HostPass(self._model, batch, self.masks)
        return self._last


class _HostPass:
    def __init__(self, model: Callable[[ForwardBatch], HostLogits], batch: ForwardBatch, masks: MaskPool) -> None:
        self._model, self._batch, self._masks = model, batch, masks
        self._outcomes: dict[int, SampleResult] = {}

    def draw(self, draws: Sequence[SamplingRow | None]) -> None:
        narrow = {row: few for row, draw in enumerate(draws) if (few := self._few(draw)) is not None}
        self._draws, self._logits = draws, self._model(self._batch._replace(narrow=narrow))

    def wait(self) -> None:
        pass

    def outcome(self, row: int) -> SampleResult:
        if row not in self._outcomes:
            draw = self._draws[row]
            self._outcomes[row] = self._outcome(draw, np.asarray(self._logits[row])) if draw else SampleResult(0)
        return self._outcomes[row]

    def _few(self, draw: SamplingRow | None) -> Ints | None:
        if draw is None:
            return _NO_TOKENS
        if draw.mask is None or draw.alternatives is not None or draw.needs_wish:
            return None
        index = self._masks.index(draw.mask)
        return (
            walk.members(self._masks.words[index]) if self._masks.sizes[index] <= self._masks.tokens // _FEW else None
        )

    def _outcome(self, draw: SamplingRow, logits: Floats) -> SampleResult:
        logprobs = None if draw.alternatives is None else _log_softmax(logits)
        if draw.adjustments:
            apply_penalties(torch.from_numpy(logits)[None], {0: draw.adjustments})
        wish = int(logits.argmax()) if draw.needs_wish else NO_TOKEN
        ending = sampling.likeliest(logits, self._words(draw.endings)) if draw.endings else NO_TOKEN
        token = sampling.sample(logits, self._words(draw.mask) if draw.mask else None, *draw.settings)
        if logprobs is None:
            return SampleResult(token, ending, wish)
        count = draw.alternatives or 0
        top = np.argpartition(-logprobs, min(count, len(logprobs) - 1))[:count]
        top = top[np.argsort(-logprobs[top], kind="stable")]
        known = {one: float(logprobs[one]) for one in (token, draw.expected)}
        rank = 1 + int(np.count_nonzero(logprobs > logprobs[draw.expected]))
        return SampleResult(
            token, ending, wish, known, tuple(zip(top.tolist(), logprobs[top].tolist(), strict=True)), rank
        )

    def _words(self, mask: Mask) -> Bits:
        words: Bits = self._masks.words[self._masks.index(mask)]
        return words


def _log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
