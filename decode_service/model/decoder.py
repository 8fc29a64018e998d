"""One decoder for the Llama, Mistral, Qwen2 and Qwen3 families, on any set of kernels."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from decode_service.kernels.interface import Kernels
from decode_service.model.batch import Rows
from decode_service.model.checkpoint import Checkpoint
from decode_service.model.head import Head
from decode_service.model.interface import Inputs
from decode_service.model.pool import Pool
from decode_service.model.ranks import Ranks
from decode_service.model.sizes import Sizes
from decode_service.model.weights import Weights, check_all_used
from shared.jit import Ints


class _Projection:
    def __init__(self, kernels: Kernels, weight: Tensor, bias: Tensor | None) -> None:
        self._product = kernels.product(weight)
        self._bias = None if bias is None else bias.to(kernels.device, kernels.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x) if self._bias is None else self._product(x).add_(self._bias)


class _Loader(NamedTuple):
    """Reads one rank's share of the weights. `sizes` are those of the whole model."""

    weights: Weights
    sizes: Sizes
    kernels: Kernels
    ranks: Ranks

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.get(f"{name}.weight", size).to(self.kernels.device, self.kernels.dtype)

    def outward(self, unit: int, parts: dict[str, tuple[int, range]], has_biases: bool) -> _Projection:
        """Matrices that read the hidden state, stacked. Each has so many units of outputs, of which these are ours."""
        matrices, biases = [], []
        for name, (count, own) in parts.items():
            rows = slice(own.start * unit, own.stop * unit)
            matrices.append(self.weights.get(f"{name}.weight", count * unit, self.sizes.hidden)[rows])
            if has_biases:
                biases.append(self.weights.get(f"{name}.bias", count * unit)[rows])
        return _Projection(self.kernels, torch.cat(matrices), torch.cat(biases) if biases else None)

    def inward(self, unit: int, name: str, count: int, own: range, may_have_bias: bool) -> _Projection:
        """A matrix that writes the hidden state. The ranks' results are summed, so only one may add the bias."""
        matrix = self.weights.get(f"{name}.weight", self.sizes.hidden, count * unit)
        has_bias = may_have_bias and f"{name}.bias" in self.weights and not self.ranks.rank
        bias = self.weights.get(f"{name}.bias", self.sizes.hidden) if has_bias else None
        return _Projection(self.kernels, matrix[:, own.start * unit : own.stop * unit].contiguous(), bias)


class _Layer:
    def __init__(self, config: Any, load: _Loader, pool: Pool, index: int) -> None:
        self._pool, self._index, self._ranks = pool, index, load.ranks
        sizes, share, name = load.sizes, load.ranks.share(load.sizes), f"model.layers.{index}"
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        heads, kv_heads, inner = (
            (sizes.heads, share.heads),
            (sizes.kv_heads, share.kv_heads),
            (sizes.inner, share.inner),
        )
        attention_bias, mlp_bias = (getattr(config, key, False) for key in ("attention_bias", "mlp_bias"))
        self._gate_up = load.outward(1, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, mlp_bias)
        self._down = load.inward(1, f"{mlp}.down_proj", *inner, mlp_bias)
        qkv = {f"{attn}.q_proj": heads, f"{attn}.k_proj": kv_heads, f"{attn}.v_proj": kv_heads}
        self._qkv = load.outward(sizes.head, qkv, attention_bias or config.model_type == "qwen2")
        self._out = load.inward(sizes.head, f"{attn}.o_proj", *heads, attention_bias)
        self._attention_norm = load.vector(f"{name}.input_layernorm", sizes.hidden)
        self._mlp_norm = load.vector(f"{name}.post_attention_layernorm", sizes.hidden)
        self._head_norms = None
        if config.model_type == "qwen3":
            q_norm, k_norm = (load.vector(f"{attn}.{part}_norm", sizes.head) for part in "qk")
            self._head_norms = torch.stack([q_norm] * len(share.heads) + [k_norm] * len(share.kv_heads))

    def attend(self, x: Tensor, residual: Tensor, inputs: Inputs, rotation: tuple[Tensor, Tensor]) -> Tensor:
        """`x` is what the layer before adds to `residual`."""
        pool, sizes, index = self._pool, self._pool.sizes, self._index
        pool.kernels.add_and_normalize(x, residual, self._attention_norm, sizes.epsilon)
        qkv = self._qkv(x).view(x.shape[0], -1, sizes.head)
        if self._head_norms is not None:
            normed = qkv[:, : len(self._head_norms)]
            torch.mul(torch.rms_norm(normed, [sizes.head], eps=sizes.epsilon), self._head_norms, out=normed)
        queries = pool.kernels.rotate_and_store(qkv, *rotation, inputs.slots, pool.keys[index], pool.values[index])
        return pool.attend(index, queries, inputs.reads, sizes.head**-0.5).flatten(1)

    def feed_forward(self, attended: Tensor, residual: Tensor) -> Tensor:
        """Returns what this layer has yet to add to `residual`."""
        start_sum = self._ranks.start_sum
        if not self._ranks.overlaps:
            return start_sum(self._mlp(start_sum(self._out(attended))(), residual))()
        sums = [start_sum(self._out(half)) for half in attended.chunk(2)]
        sums = [start_sum(self._mlp(finish(), half)) for finish, half in zip(sums, residual.chunk(2), strict=True)]
        return torch.cat([finish() for finish in sums])

    def _mlp(self, x: Tensor, residual: Tensor) -> Tensor:
        kernels = self._pool.kernels
        kernels.add_and_normalize(x, residual, self._mlp_norm, self._pool.sizes.epsilon)
        return self._down(kernels.gated_silu(self._gate_up(x)))


class Decoder:
    """It has logits for the first `vocabulary_size` tokens only, and only on rank 0."""

    def __init__(self, checkpoint: Checkpoint, vocabulary_size: int, pool: Pool, ranks: Ranks) -> None:
        self.pool = pool
        config, weights, kernels = checkpoint.config, checkpoint.weights(), pool.kernels
        load = _Loader(weights, sizes := Sizes.of(config), kernels, ranks)
        indexes = tqdm(range(sizes.layers), "Loading weights", unit="layer", disable=bool(ranks.rank) or None)
        self._layers = [_Layer(config, load, pool, index) for index in indexes]
        self._norm = load.vector("model.norm", sizes.hidden)
        self._embedding = weights.get("model.embed_tokens.weight", config.vocab_size, sizes.hidden).to(kernels.device)
        if not ranks.rank:
            is_tied = config.tie_word_embeddings and "lm_head.weight" not in weights
            head = self._embedding if is_tied else weights.get("lm_head.weight", config.vocab_size, sizes.hidden)
            self._head = Head(head, vocabulary_size, kernels, is_tied=is_tied)
            check_all_used(weights.unread)  # The other ranks leave the head and some biases to this one.
        frequencies, self._rope_scale = _rope(config, sizes.head)
        self._frequencies = frequencies.to(kernels.device)

    def body(self, inputs: Inputs, wanted: Tensor | None) -> Tensor:
        kernels, angles = self.pool.kernels, inputs.positions[:, None] * self._frequencies
        rotation = angles.cos() * self._rope_scale, angles.sin() * self._rope_scale
        x = self._embedding.index_select(0, inputs.tokens).to(kernels.dtype)
        residual = torch.zeros_like(x)
        *layers, last = self._layers
        for layer in layers:
            x = layer.feed_forward(layer.attend(x, residual, inputs, rotation), residual)
        x = last.attend(x, residual, inputs, rotation)
        if wanted is not None:  # Of the other rows, the last layer had only to store the keys and values.
            x, residual = x.index_select(0, wanted), residual.index_select(0, wanted)
        if not len(x):
            return residual
        x = last.feed_forward(x, residual)
        kernels.add_and_normalize(x, residual, self._norm, self.pool.sizes.epsilon)
        return x

    def head(self, hidden: Tensor) -> Tensor:
        return self._head(hidden).contiguous()

    def head_rows(self, hidden: Tensor, narrow: Mapping[int, Ints]) -> Rows:
        return self._head.rows(hidden, narrow)


def _rope(config: Any, head: int) -> tuple[Tensor, float]:
    parameters = config.rope_parameters
    if parameters["rope_type"] == "default":
        return 1 / parameters["rope_theta"] ** (torch.arange(0, head, 2) / head), 1.0
    return ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
