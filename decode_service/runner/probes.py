"""Made-up work for start-up, and the checks that a device's fast path must pass on it before it serves."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from decode_service.batch import ForwardBatch, SequenceRows
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.kernels.interface import DeviceKernels
from decode_service.layers.kv_pool import KVPool
from decode_service.models.staging import stage, upload

_TOLERANCES = {4: 1e-4, 2: 3e-2}  # As a share of the largest value, by the bytes of a number.
_SETTINGS = ((0, 0, 1, 0), (0.7, 0, 1, 0), (1, 5, 1, 0), (0.5, 0, 0.8, 0), (1, 0, 1, 0.2), (1.5, 20, 0.9, 0.01))


def probe(rows: int, longest: int, seed: int = 0, *, wanted: int | None = None) -> ForwardBatch:
    """Make a batch of random prompts in the pool's first slots, with logits for the first rows, or for all."""
    tokens, slots = np.random.default_rng(seed).integers(8, size=rows).tolist(), np.arange(rows, dtype=np.int32)
    spans = [
        SequenceRows(tokens[row : row + longest], slots[row : row + longest], ()) for row in range(0, rows, longest)
    ]
    return ForwardBatch.pack(spans)._replace(wanted=slots[:wanted])


def assert_close(what: str, actual: Tensor, expected: Tensor) -> None:
    """Raise an `ArithmeticError` unless two results agree, within what their type's rounding allows."""
    error, scale = (actual.float() - expected.float()).abs().max(), expected.float().abs().max()
    if not error <= _TOLERANCES[expected.itemsize] * scale:
        raise ArithmeticError(f"{what} is off by {float(error):.3g}, among values of up to {float(scale):.3g}")


def check_kernels(
    kernels: DeviceKernels, reference: DeviceKernels, sizes: ModelDimensions, vocabulary_size: int
) -> None:
    """Compare kernels with a reference, on the same random inputs in the sizes of the model."""
    ours, theirs = (_results(one, sizes, vocabulary_size) for one in (kernels, reference))
    if not torch.equal(ours.pop("sampling"), theirs.pop("sampling")):
        raise ArithmeticError("sampling gives other tokens")
    for name, expected in theirs.items():
        assert_close(name, ours[name], expected)


def _results(kernels: DeviceKernels, sizes: ModelDimensions, vocabulary_size: int) -> dict[str, Tensor]:
    random = torch.Generator().manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
        return torch.randn(shape, generator=random).to(kernels.device, dtype)

    # A chunk of a prompt, and then a draft and two decoding rows that share a long prefix.
    prefix, own = list(range(300)), (range(300, 380), range(380, 385), range(385, 386), range(386, 395))
    contexts = [np.array([*prefix[: 300 * bool(index)], *slots], np.int32) for index, slots in enumerate(own)]
    batch = ForwardBatch.pack(
        [SequenceRows([0] * rows, slots, ()) for rows, slots in zip((40, 3, 1, 1), contexts, strict=True)]
    )
    pool, rows = KVPool(sizes._replace(layers=2, windows=(None, 100)), kernels), len(batch.tokens)
    pool.keys, pool.values = ([normal(sizes.kv_heads, 400, sizes.head)] * 2 for _ in range(2))
    inputs, _ = stage(batch, pool)

    angles, qkv = (
        normal(rows, sizes.head // 2, dtype=torch.float32),
        normal(rows, sizes.heads + 2 * sizes.kv_heads, sizes.head),
    )
    queries = kernels.rotate_and_store(qkv, angles.cos(), angles.sin(), inputs.slots, pool.keys[0], pool.values[0])
    update, residual = normal(3, sizes.hidden), normal(3, sizes.hidden)
    kernels.add_and_normalize(update, residual, normal(sizes.hidden), 1e-5)
    sinks = normal(sizes.heads, dtype=torch.float32)
    return {
        "RoPE": queries,
        "the KV store": torch.cat([pool.keys[0], pool.values[0]]),
        "attention": pool.attend(0, queries, inputs.attention_metadata, sizes.head**-0.5),
        "attention in a window": pool.attend(1, queries, inputs.attention_metadata, sizes.head**-0.5, sinks=sinks),
        "the norm": torch.cat([update, residual]),
        "the activation": kernels.gated_silu(normal(3, 2 * max(sizes.inner, 1))),
        "sampling": _samples(kernels, 4 * normal(2 * len(_SETTINGS), vocabulary_size, dtype=torch.float32)),
    }


def _samples(kernels: DeviceKernels, logits: Tensor) -> Tensor:
    """Sample under each kind of setting. The noise is 0 or the masks are sparse, so that rounding decides nothing."""
    random, (rows, size) = np.random.default_rng(0), logits.shape
    allowed = random.random((2, size + -size % 32)) < 64 / size
    settings: Sequence[Sequence[float]] = [(*one, noise) for one in _SETTINGS for noise in (0, random.random())]
    mask_rows = np.array([(row % 4 // 2 if row % 2 else -1, row % 3 - 1) for row in range(rows)], np.int32)
    masks = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
    return kernels.sample(logits, *upload([masks, mask_rows, np.array(settings, np.float32)], kernels.device))
