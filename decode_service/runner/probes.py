"""Made-up work for start-up, and the checks that a device's fast path must pass on it before it serves."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from decode_service.batch import NO_STATE, RING, ForwardBatch, Scan, SequenceRows
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.kernels.interface import NO_SINK, Activation, DeltaRule, DeviceKernels, RowContexts, Scans, Scoring
from decode_service.runner.logits import in_float32

_TOLERANCES = {4: 1e-4, 2: 3e-2, 1: 0.13}  # As a share of the largest value, by the bytes of a number.
_SETTINGS = ((0, 0, 1, 0), (0.7, 0, 1, 0), (1, 5, 1, 0), (0.5, 0, 0.8, 0), (1, 0, 1, 0.2), (1.5, 20, 0.9, 0.01))
_GROUP_ENDS = ((0, 1, 1, 20), (70, 70, 75, 150))  # Few rows for each expert and many, and some experts with none.
_SCANS = (
    Scan(0, 40, 0, 0, 39, NO_STATE, 0, 0, 0),  # A prompt.
    Scan(40, 1, 0, 0, 0, 5, 1, 1, 70),  # The last token of one, after a saved state.
    Scan(41, 5, 4, 0, 4, 2, 2, 2, 3 * RING - 2),  # A draft, after one that stood.
    Scan(46, 1, 9, 4, 1, 3, 3, 3, 1),  # A row that runs ahead of a draft.
    Scan(0, 0, 0, 0, 0, 0, 0, 0, 0),  # Padding.
)
_NUDGES = ((-2e-5, -2e-5), (-2e-5, 2e-5), (2e-5, -2e-5), (2e-5, 2e-5))  # To top_p and to the noise.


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
    ours, theirs = (_results(one, sizes) for one in (kernels, reference))
    for name, expected in theirs.items():
        assert_close(name, ours[name], expected)
    for logits, masks, mask_rows, settings in _sampling_cases(kernels, vocabulary_size):
        # A draw or a nucleus that lies this close to a boundary may be rounded to either side of it.
        nearby = (settings + settings.new_tensor([0, 0, top_p, 0, noise]) * (settings < 1) for top_p, noise in _NUDGES)
        low, high = torch.stack([reference.sample(logits, masks, mask_rows, one) for one in nearby]).aminmax(dim=0)
        tokens = kernels.sample(logits, masks, mask_rows, settings)
        if not ((low <= tokens) & (tokens <= high)).all():
            raise ArithmeticError("sampling gives other tokens")


def _results(kernels: DeviceKernels, sizes: ModelDimensions) -> dict[str, Tensor]:
    """Run each kernel of a layer, and the penalties."""
    random = torch.Generator().manual_seed(0)

    def normal(*shape: int, dtype: torch.dtype = kernels.dtype) -> Tensor:
        return torch.randn(shape, generator=random).to(kernels.device, dtype)

    contexts, heads, kv_heads, head = _contexts(), sizes.heads, sizes.kv_heads, sizes.head
    arrays = kernels.attention_metadata(contexts, heads, kv_heads, head, True)
    metadata = [torch.from_numpy(array).to(kernels.device) for array in arrays]
    slots = torch.from_numpy(contexts.slots[contexts.starts + contexts.positions]).to(kernels.device)
    keys, values = pool = normal(2, kv_heads, len(contexts.slots), head, dtype=kernels.pool_dtype)
    angles = normal(len(slots), sizes.rotary_pairs, dtype=torch.float32)
    qkv = normal(len(slots), heads + 2 * kv_heads, head)
    queries = kernels.rotate_and_store(qkv, angles.cos(), angles.sin(), slots, *(stored := pool.clone()))
    update, residual = normal(3, sizes.hidden), normal(3, sizes.hidden)
    kernels.add_and_normalize(update, residual, normal(sizes.hidden, dtype=torch.float32), 1e-5)
    sinks = 4 + normal(heads, dtype=torch.float32)
    plain = Scoring(head**-0.5, 0.0, len(contexts.slots), torch.full_like(sinks, NO_SINK))
    gate_up = normal(3, 2 * max(sizes.expert_inner or sizes.inner, 1))
    results = {
        "RoPE": queries,
        "the KV store": stored,
        "attention": kernels.attend(queries, keys, values, metadata, plain),
        "attention in a window": kernels.attend(queries, keys, values, metadata, Scoring(plain.scale, 2.0, 300, sinks)),
        "the norm": torch.cat([update, residual]),
        "the activation": torch.cat([kernels.act_and_mul(gate_up, activation) for activation in Activation]),
        "penalizing": _penalized(kernels, normal(4, 504, dtype=torch.float32)[:, :500]),
    }
    if sizes.expert_inner:
        product = kernels.grouped_matmul(normal(len(_GROUP_ENDS[0]), sizes.hidden, sizes.expert_inner) / 8)
        ends = torch.tensor(_GROUP_ENDS, dtype=torch.int32, device=kernels.device)
        outputs = [product(normal(int(own[-1]), sizes.expert_inner), own) for own in ends]
        results["the experts' product"] = torch.cat(outputs)
    return results | (_recurrent_results(kernels, sizes, normal) if sizes.taps else {})


def _recurrent_results(
    kernels: DeviceKernels, sizes: ModelDimensions, normal: Callable[..., Tensor]
) -> dict[str, Tensor]:
    """Run the kernels of a recurrent layer, with two key heads that serve two value heads each."""
    (key, value), rows, device = sizes.state, sum(scan.rows for scan in _SCANS), kernels.device
    saves = torch.full([rows], NO_STATE, dtype=torch.int32, device=device)
    saves[1], saves[17] = 6, 7
    scans = Scans(torch.tensor(_SCANS, dtype=torch.int32, device=device), saves, sum(scan.replayed for scan in _SCANS))
    channels = 4 * (key + value + 2) if key else sizes.hidden
    tails, rings, weight = normal(8, sizes.taps - 1, channels), normal(4, RING, channels), normal(sizes.taps, channels)
    convolved = kernels.convolve(normal(rows, channels), weight.float(), tails, rings, scans)
    results = {"the convolution": convolved, "its states": tails, "its rings": rings}
    if key:
        rates, biases, matrices = (normal(*shape, dtype=torch.float32) for shape in ([4], [4], [8, 4, key, value]))
        out = kernels.delta_rule(normal(*convolved.shape), DeltaRule(2, rates.abs() / 4, biases), matrices, scans)
        results |= {"the delta rule": out, "its matrices": matrices}
    return results


def _penalized(kernels: DeviceKernels, logits: Tensor) -> Tensor:
    """Penalize all rows but one, for texts that overlap and in which most tokens come several times."""
    history = np.random.default_rng(0).integers(logits.shape[1] - 50, size=3_000, dtype=np.int32)
    rows, spans = (
        np.array([3, 0, 1], np.int32),
        np.array([(0, 300, 1_500), (1_500, 2_900, 2_910), (7, 90, 90)], np.int32),
    )
    strengths = np.array([(1.3, 0.5, 0.1), (1, -0.7, 0.2), (0.8, 1, 1)], np.float32)
    kernels.penalize(logits, *(torch.from_numpy(one).to(kernels.device) for one in (history, rows, spans, strengths)))
    return logits


def _contexts() -> RowContexts:
    """Make rows for every kind of attention: a prompt's chunk, then drafts and decoding rows that share a prefix."""
    rows, length, shared = np.array([70, 4, 4, 4, 4, 1, 1]), 500, 400
    table = np.random.default_rng(0).permutation(len(rows) * length).reshape(-1, length)
    table[2:, :shared] = table[1, :shared]
    starts = np.repeat(length * np.arange(len(rows)), rows)
    positions = np.concatenate([np.arange(-count, 0) + length - 9 * seat for seat, count in enumerate(rows)])
    return RowContexts(*(array.astype(np.int32) for array in (table.ravel(), starts, positions)))


def _sampling_cases(kernels: DeviceKernels, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Make arguments for `sample` with each kind of setting and mask, as the head gives logits and in float32."""
    random, rows = np.random.default_rng(0), 2 * len(_SETTINGS)
    allowed = random.random((2, size + -size % 32)) < np.array([[64 / size], [0.5]])
    masks = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
    mask_rows = np.array([(row % 4 // 2 if row % 2 else -1, row % 3 - 1) for row in range(rows)], np.int32)
    settings = np.array([(*one, random.random()) for one in _SETTINGS for _ in range(2)], np.float32)
    words, indexes, numbers = (torch.from_numpy(array).to(kernels.device) for array in (masks, mask_rows, settings))
    padded = torch.from_numpy(random.normal(scale=4, size=(rows, size + -size % 8)))
    logits = padded.to(kernels.device, kernels.dtype)[:, :size]
    yield logits, words, indexes, numbers
    if kernels.dtype != torch.float32:
        yield in_float32(logits), words, indexes, numbers
