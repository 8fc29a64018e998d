"""Captures CUDA graphs of the output layer and the sampler together, one for each bucket of sampled rows.

They serve the usual step, which does nothing to its logits but sample them. They never leave the graph's memory.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from decode_service.engine.sampling import GREEDY, NO_MASK
from decode_service.models.staging import upload
from decode_service.runner.cuda_graphs import Capture
from guiderail_shared.jit import Floats, Ints

Sampler = Callable[[Tensor, Tensor, Tensor], Tensor]  # From hidden states, mask rows and settings to tokens.


class SamplingGraphs:
    """Holds a graph of `sampler` for each bucket, and the buffers that they read. `example` is some hidden states."""

    def __init__(self, sampler: Sampler, example: Tensor, buckets: list[int], capture: Capture) -> None:
        self.most_rows = buckets[-1]
        self._sampler, self._buckets = sampler, buckets
        self._hidden = example.new_zeros(self.most_rows, example.shape[1])
        self._buffer = example.new_zeros(8 * (self.most_rows + 1), dtype=torch.int32)  # Seven a row, and alignment.
        self._masks = np.full((self.most_rows, 2), NO_MASK, np.int32)  # These two are for rows of padding.
        self._settings = np.tile(np.array(GREEDY, np.float32), (self.most_rows, 1))
        self._replays = {}
        for rows in buckets[::-1]:  # With the largest first, the others fit in its memory.
            run = partial(sampler, *self._stage(rows, self._hidden[:0], self._masks[:0], self._settings[:0]))
            run()  # Compiling a kernel cannot be captured.
            self._replays[rows] = capture(run)

    def sample(self, hidden: Tensor, masks: Ints, settings: Floats) -> Tensor:
        """Return what the sampler gives for up to `most_rows` rows. It holds until any graph is replayed again."""
        rows = self._buckets[bisect_left(self._buckets, len(hidden))]
        self._stage(rows, hidden, masks, settings)
        return self._replays[rows]()[:, : len(hidden)]

    def check(self) -> None:
        """Compare each graph with its kernels launched one by one, on other inputs than it was captured with."""
        random = np.random.default_rng(0)
        for rows, replay in self._replays.items():
            hidden = torch.from_numpy(random.standard_normal((rows, self._hidden.shape[1]), np.float32))
            settings = self._settings[:rows].copy()
            settings[::2, 0], settings[::4, 1], settings[:, 4] = 1, 5, random.random(rows)
            expected = self._sampler(*self._stage(rows, hidden, self._masks[:rows], settings))
            if not torch.equal(replay(), expected):
                raise ArithmeticError(f"the graph that samples {rows} rows gives other tokens")

    def _stage(self, rows: int, hidden: Tensor, masks: Ints, settings: Floats) -> list[Tensor]:
        """Pad the inputs to a bucket, and copy them to where its graph reads them."""
        count = len(hidden)
        self._hidden[:count] = hidden
        padded = (
            np.concatenate([masks, self._masks[count:rows]]),
            np.concatenate([settings, self._settings[count:rows]]),
        )
        return [self._hidden[:rows], *upload(padded, self._hidden.device, self._buffer)]
