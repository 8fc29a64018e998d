"""Runs passes in this thread. Nothing is gained by starting early here, so a pass waits until it is to be sampled.

It thus knows its masks before it computes logits, and a row behind a wrong guess is never sampled.
"""

from collections.abc import Callable

import numpy as np
import torch

from decode_service.batch import ForwardBatch, HostLogits
from decode_service.engine.arrays import has_bit
from decode_service.engine.sampling import NO_MASK, NOT_SAMPLED, Samples, SamplingBatch, SamplingRow, Scores
from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.kernels.cpu import sampling
from decode_service.kernels.interface import NO_TOKEN
from decode_service.kernels.reference import penalize
from decode_service.runner.logits import apply_biases
from guiderail_shared.jit import Floats, Ints
from guiderail_shared.masks import walk

_FEW = 30  # One token in so many is cheaper to score alone than all are together.
_NO_TOKENS: Ints = np.zeros(0, np.int32)


class HostExecutor:
    """Runs passes with the CPU's kernels, and samples them in NumPy."""

    def __init__(self, model: Callable[[ForwardBatch], HostLogits], masks: MaskPool) -> None:
        self.masks = masks
        self._model = model
        self._last: _HostPass | None = None

    def launch(self, batch: ForwardBatch) -> "_HostPass":
        if self._last and (is_placeholder := batch.tokens < 0).any():
            batch.tokens[is_placeholder] = self._last.samples.tokens[0, ~batch.tokens[is_placeholder]].clip(0)
        self._last = _HostPass(self._model, batch, self.masks)
        return self._last


class _HostPass:
    def __init__(self, model: Callable[[ForwardBatch], HostLogits], batch: ForwardBatch, masks: MaskPool) -> None:
        self._model, self._batch, self._masks = model, batch, masks

    def sample(self, batch: SamplingBatch) -> None:
        rows, masks = list(map(SamplingRow._make, batch.rows.tolist())), batch.masks[:, 0].tolist()
        narrow = {number: few for number, few in enumerate(map(self._narrow_tokens, rows, masks)) if few is not None}
        logits = self._model(self._batch._replace(narrow=narrow))
        tokens, scores, astray = np.full((3, len(rows)), NOT_SAMPLED, np.int32), {}, None
        for number, row in enumerate(rows):
            if row.is_sampled and row.seat != astray:
                own = np.asarray(logits[number])
                logprobs = torch.from_numpy(own).log_softmax(0).numpy() if row.alternatives >= 0 else None
                tokens[:, number] = token, _, _ = self._sample(batch, number, row, own)
                if logprobs is not None:
                    scores[number] = _scores(logprobs, row, token)
                astray = row.seat if self._refutes(row, token) else None
        self.samples = Samples(tokens, scores)

    def wait(self) -> Samples:
        return self.samples

    def _narrow_tokens(self, row: SamplingRow, mask: int) -> Ints | None:
        """List the only tokens whose logits a row needs, or return None if computing all is as cheap."""
        if not row.is_sampled:
            return _NO_TOKENS
        if mask == NO_MASK or row.alternatives >= 0 or row.needs_wish:
            return None
        return walk.members(self._masks.words[mask]) if self._masks.sizes[mask] <= self._masks.tokens // _FEW else None

    def _sample(self, batch: SamplingBatch, number: int, row: SamplingRow, logits: Floats) -> tuple[int, int, int]:
        """Return a row's sample, its ending and its wish."""
        if penalties := batch.penalties and batch.penalties.of(number):
            arrays = logits[None], penalties.history, penalties.rows, penalties.spans, penalties.strengths
            penalize(*map(torch.from_numpy, arrays))
        if biases := batch.biases and batch.biases.of(number):
            apply_biases(torch.from_numpy(logits)[None], biases)
        words, (mask, endings) = self._masks.words, batch.masks[number].tolist()
        temperature, top_k, top_p, min_p, noise = batch.settings[number].tolist()
        wish = int(logits.argmax()) if row.needs_wish else NO_TOKEN
        ending = NO_TOKEN if endings == NO_MASK else sampling.likeliest(logits, words[endings])
        allowed = None if mask == NO_MASK else words[mask]
        return sampling.sample(logits, allowed, temperature, int(top_k), top_p, min_p, noise), ending, wish

    def _refutes(self, row: SamplingRow, token: int) -> bool:
        """Tell whether a sample shows the row's guess to be wrong. A banned one may yet be redirected to it."""
        if row.is_forced or token == row.expected:
            return False
        return token < 0 or row.allowed == NO_MASK or has_bit(self._masks.words[row.allowed], token)


def _scores(logprobs: Floats, row: SamplingRow, token: int) -> Scores:
    top = sampling.top_tokens(logprobs, row.alternatives)
    known = {one: float(logprobs[one]) for one in (token, row.expected)}
    rank = 1 + int(np.count_nonzero(logprobs > logprobs[row.expected]))
    return Scores(known, tuple(zip(top.tolist(), logprobs[top].tolist(), strict=True)), rank)
