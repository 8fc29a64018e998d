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
    """Runs passes with the CPU's kernels, and samples them in NumPy."""

    def __init__(self, model: Callable[[ForwardBatch], HostLogits], masks: MaskPool) -> None:
        self.masks = masks
        self._model = model
        self._last: _HostPass | None = None

    def launch(self, batch: ForwardBatch) -> "_HostPass":
        for row in np.flatnonzero(batch.tokens < 0):
            assert self._last
            batch.tokens[row] = max(self._last.result(~int(batch.tokens[row])).token, 0)
        self._last = _HostPass(self._model, batch, self.masks)
        return self._last


class _HostPass:
    def __init__(self, model: Callable[[ForwardBatch], HostLogits], batch: ForwardBatch, masks: MaskPool) -> None:
        self._model, self._batch, self._masks = model, batch, masks
        self._results: dict[int, SampleResult] = {}

    def sample(self, specs: Sequence[SamplingRow | None]) -> None:
        narrow = {row: few for row, spec in enumerate(specs) if (few := self._narrow_tokens(spec)) is not None}
        self._specs, self._logits = specs, self._model(self._batch._replace(narrow=narrow))

    def wait(self) -> None:
        pass

    def result(self, row: int) -> SampleResult:
        if row not in self._results:
            spec = self._specs[row]
            self._results[row] = self._sample(spec, np.asarray(self._logits[row])) if spec else SampleResult(0)
        return self._results[row]

    def _narrow_tokens(self, spec: SamplingRow | None) -> Ints | None:
        """List the only tokens whose logits a row needs, or return None if computing all is as cheap."""
        if spec is None:
            return _NO_TOKENS
        if spec.mask is None or spec.alternatives is not None or spec.needs_wish:
            return None
        index = self._masks.index(spec.mask)
        return (
            walk.members(self._masks.words[index]) if self._masks.sizes[index] <= self._masks.tokens // _FEW else None
        )

    def _sample(self, spec: SamplingRow, logits: Floats) -> SampleResult:
        logprobs = None if spec.alternatives is None else _log_softmax(logits)
        if spec.adjustments:
            apply_penalties(torch.from_numpy(logits)[None], {0: spec.adjustments})
        wish = int(logits.argmax()) if spec.needs_wish else NO_TOKEN
        ending = sampling.likeliest(logits, self._words(spec.endings)) if spec.endings else NO_TOKEN
        token = sampling.sample(logits, self._words(spec.mask) if spec.mask else None, *spec.settings)
        if logprobs is None:
            return SampleResult(token, ending, wish)
        count = spec.alternatives or 0
        top = np.argpartition(-logprobs, min(count, len(logprobs) - 1))[:count]
        top = top[np.argsort(-logprobs[top], kind="stable")]
        known = {one: float(logprobs[one]) for one in (token, spec.expected)}
        rank = 1 + int(np.count_nonzero(logprobs > logprobs[spec.expected]))
        alternatives = tuple(zip(top.tolist(), logprobs[top].tolist(), strict=True))
        return SampleResult(token, ending, wish, known, alternatives, rank)

    def _words(self, mask: Mask) -> Bits:
        words: Bits = self._masks.words[self._masks.index(mask)]
        return words


def _log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
