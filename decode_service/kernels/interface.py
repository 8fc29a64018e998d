"""Defines what a model asks of its kernels. Tensors are contiguous, and kernels trust their shapes."""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from decode_service.quantization.weight import Weight
from guiderail_shared.jit import Ints

NO_SINK = -1e30
NO_TOKEN = -1  # What sampling gives if the logits are not finite, or the mask is empty.
GREEDY_BELOW = 1e-5
L2_EPSILON = 1e-6  # Added to the square of a query's or a key's length, in a delta rule.
FP8_GREATEST = torch.finfo(torch.float8_e4m3fn).max

MatMul = Callable[[Tensor], Tensor]
GroupedMatMul = Callable[[Tensor, Tensor], Tensor]  # It takes rows that are sorted by group, and where each group ends.


class Activation(Enum):
    """The function of an MLP's gate. Both are x times a sigmoid: of x, or of `GELU_LINEAR * x + GELU_CUBIC * x**3`."""

    SILU = auto()
    GELU_TANH = auto()


GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


class RowContexts(NamedTuple):
    """The KV slots that each row attends to: `slots[start : start + position + 1]`.

    One request's rows are adjacent, and their positions rise by one. Rows of padding come last, and start at -1.
    Two rows that have the same slot at a position have the same slots at all earlier ones, as paths in a tree do.
    `slots` may be far larger than what the rows read, so it is never copied or scanned.
    """

    slots: Ints
    starts: Ints
    positions: Ints


class Scoring(NamedTuple):
    """How one layer's attention turns dot products into scores."""

    scale: float
    cap: float  # Scores are squashed into this range, unless it is 0.
    window: int  # A row sees only so many of its latest slots.
    sinks: Tensor  # For each head, a score that has no value, in float32.


class Scans(NamedTuple):
    """Which states the recurrent layers of one pass read and write."""

    table: Tensor  # The fields of each sequence's `Scan`. One that has no rows is padding.
    saves: Tensor  # As in `ForwardBatch`.
    replayed: int  # No less than the inputs that all of them replay.


class DeltaRule(NamedTuple):
    """One layer's gated delta rule. A head's state decays by `exp(-rate * softplus(a + bias))` at each token."""

    key_heads: int  # Each serves so many value heads in a row.
    rates: Tensor
    biases: Tensor


class LowRank(Protocol):
    """The LoRA terms of one product, whose outputs come in parts. It has slots from 1 on, each for one adapter."""

    def store(self, slot: int, part: int, a: Tensor, b: Tensor) -> None:
        """Give a slot the term `x @ a.T @ b.T` for one part, in place of any that it had. The rank may be 0."""

    def add(self, x: Tensor, out: Tensor, slots: Tensor) -> None:
        """Add to each row of `out` the terms of its slot. Slot 0 has none."""


class Kernels(Protocol):
    """The operations that a model's layers are made of, for one device and dtype."""

    device: torch.device
    dtype: torch.dtype  # Of a product's factors.
    pool_dtype: torch.dtype  # The same, or FP8, which has no scale and is clamped to `FP8_GREATEST`.
    activation_dtype: torch.dtype  # Of what the kernels take and return.

    @property
    def name(self) -> str: ...

    def width(self, head: int) -> int:
        """Return a head's size in the KV pool and in queries, where it is padded with zeros."""

    def matmul(self, weight: Weight) -> MatMul:
        """Prepare a weight for these kernels, and return the function that computes `x @ weight.T`.

        A quantized weight stays quantized. Its `order` is left to the caller.
        """

    @property
    def gated_matmul(self) -> Callable[[Tensor], MatMul] | None:
        """What does as `matmul`, fused with `act_and_mul` for SiLU, if these kernels have such a product."""

    def grouped_matmul(self, weights: Weight) -> GroupedMatMul:
        """Do as `matmul` for a stack of weights, each of which multiplies one group of rows. A group may be empty."""

    def low_rank(self, slots: int, rank: int, inputs: int, widths: Sequence[int]) -> LowRank:
        """Make room for so many adapters of up to this rank, on a product whose parts have these `widths`."""

    def add_and_normalize(self, update: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> None:
        """Add `update` to `residual`, and leave the RMS norm of the sum in `update`."""

    def act_and_mul(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """Compute `activation(gate) * up`, where each row holds its gate and then its up."""

    def rotate_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Apply RoPE to `qkv`, which is `[row, head, size]`. Store keys and values at `slots`, and return queries.

        `cos` and `sin` are `[row, pair]`. If a head has more than those pairs, its end stays as it is.
        """

    def attention_metadata(
        self, contexts: RowContexts, heads: int, kv_heads: int, head: int, shares_prefixes: bool
    ) -> list[Ints]:
        """Compute, on the host, the arrays that `attend` needs as `metadata` in every layer of one pass.

        The first is `contexts.slots` itself.
        """

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, metadata: Sequence[Tensor], scoring: Scoring
    ) -> Tensor:
        """Compute causal attention over the KV pool.

        Queries and the result are `[row, head, width]`. Keys and values are `[kv head, slot, width]`.
        """

    def convolve(self, x: Tensor, weight: Tensor, tails: Tensor, rings: Tensor, scans: Scans) -> Tensor:
        """Convolve each channel of each scan's inputs with a causal float32 `weight`, which is `[tap, channel]`.

        Returns the outputs of the rows, and after them those of the replayed inputs. `tails` are the states' last
        inputs, `[state, tap - 1, channel]`, and `rings` are `[ring, RING, channel]`. Both are written as the scans say.
        """

    def delta_rule(self, x: Tensor, rule: DeltaRule, matrices: Tensor, scans: Scans) -> Tensor:
        """Run a gated delta rule over what `convolve` returns, and return each row's `[head, value]`.

        An input holds the queries, the keys and the values, all yet to pass SiLU, and then each head's b and a. With
        q and k of length 1, a head's matrix S decays, gains `k ⊗ sigmoid(b) * (v - k @ S)`, and gives `q @ S` over the
        root of a key's size. `matrices` are `[state, head, key, value]` in float32, and are written as the scans say.
        """


class DeviceKernels(Kernels, Protocol):
    """Kernels that also sample on their device, so that logits need not be copied to the host."""

    def penalize(self, logits: Tensor, history: Tensor, rows: Tensor, spans: Tensor, strengths: Tensor) -> None:
        """Penalize some `rows` of float32 logits, in place.

        For each, `spans` has where in `history` its prompt starts, its reply starts and its text ends, and `strengths`
        its repetition, presence and frequency penalty. A token of the text has its logit divided by the first, or
        multiplied if negative. One of the reply then loses the second once, and the third for each time.
        """

    def sample(self, logits: Tensor, masks: Tensor, mask_rows: Tensor, settings: Tensor) -> Tensor:
        """Pick three tokens for each row of logits, and return them as `[3, row]`.

        They are the sample under the row's first mask, the likeliest token under its second, and the likeliest of all.
        `mask_rows` are `[row, 2]`, and index `masks`. A -1 there stands for no first mask, or asks for no second token.
        `settings` hold each row's temperature, top_k, top_p, min_p and noise. The logits have 16 or 32 bits, and may be
        the first columns of a wider tensor.
        """
