"""From a checkpoint to a model that is ready to run, and what a step of it costs."""

import time
from collections.abc import Callable

import numba
import numpy as np
import torch

from decode_service.kernels import linear
from decode_service.model.batch import Batch, Span
from decode_service.model.borrowed import Borrowed
from decode_service.model.checkpoint import Checkpoint
from decode_service.model.decoder import Decoder
from decode_service.model.pool import Pool
from decode_service.model.sizes import Sizes
from shared.jit import Floats

_MANY_ROWS = 49


def load_model(
    checkpoint: Checkpoint,
    vocabulary_size: int,
    slots: int,
    *,
    shares_attention: bool = True,
    kind: type[linear.Linear] | None = None,
) -> Decoder | Borrowed:
    # Torch counts physical cores and obeys OMP_NUM_THREADS. Starting Numba's pool would overwrite that count.
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)
    pool = Pool(Sizes.of(checkpoint.config), slots, shares_attention=shares_attention)
    return (Decoder if checkpoint.is_tuned else Borrowed)(checkpoint, vocabulary_size, pool, kind)


def free_rows(model: Callable[[Batch], Floats], context: int) -> float:
    """How many more rows cost as much as a pass of one row does. It overwrites the first slots."""

    def seconds(rows: int) -> float:
        batch, start = Batch.pack([Span([0] * rows, np.arange(rows, dtype=np.int32), [0])]), time.perf_counter()
        model(batch)
        return time.perf_counter() - start

    rows = min(_MANY_ROWS, context)
    one, many = (min(seconds(count) for _ in range(4)) for count in (1, rows))
    return (rows - 1) * one / max(many - one, one / 4)
