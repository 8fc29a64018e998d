"""The Llama architecture, which also serves Mistral, Qwen2 and Qwen3, on any set of kernels."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from decode_service.batch import HostLogits
from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.checkpoint.weights import Weights, check_all_used
from decode_service.kernels.interface import Kernels
from decode_service.layers.kv_pool import KVPool
from decode_service.layers.linear import ColumnParallelLinear, GatedLinear, RowParallelLinear, Sharded
from decode_service.layers.lm_head import LMHead
from decode_service.layers.parallel import AllReduce, TensorParallelGroup
from decode_service.models.interface import ModelInputs
from guiderail_shared.jit import Ints


class _DecoderLayer:
    """Attention and an MLP, each after an RMS norm. It holds one rank's shard of them."""

    def __init__(self, config: Any, weights: Weights, pool: KVPool, tp_group: TensorParallelGroup, index: int) -> None:
        self._pool, self._index, self._tp_group = pool, index, tp_group
        kernels, sizes, name = pool.kernels, ModelDimensions.of(config), f"model.layers.{index}"
        shard, hidden, attn, mlp = tp_group.shard(sizes), sizes.hidden, f"{name}.self_attn", f"{name}.mlp"
        attention_bias, mlp_bias = (getattr(config, key, False) for key in ("attention_bias", "mlp_bias"))

        gate, up, down = (Sharded.of(f"{mlp}.{part}_proj", sizes.inner, shard.inner) for part in ("gate", "up", "down"))
        self._gated = GatedLinear(weights, kernels, hidden, gate, up, has_bias=mlp_bias)
        self._down = RowParallelLinear(weights, kernels, hidden, down, adds_bias=mlp_bias and not tp_group.rank)

        q, o = (Sharded.of(f"{attn}.{part}_proj", sizes.heads, shard.heads, sizes.head) for part in "qo")
        k, v = (Sharded.of(f"{attn}.{part}_proj", sizes.kv_heads, shard.kv_heads, sizes.head) for part in "kv")
        qkv_bias = attention_bias or config.model_type == "qwen2"
        self._qkv = ColumnParallelLinear(weights, kernels, hidden, [q, k, v], has_bias=qkv_bias)
        self._out = RowParallelLinear(weights, kernels, hidden, o, adds_bias=attention_bias and not tp_group.rank)

        self._attention_norm = _norm_weight(weights, kernels, f"{name}.input_layernorm", hidden)
        self._mlp_norm = _norm_weight(weights, kernels, f"{name}.post_attention_layernorm", hidden)
        self._head_norms = None
        if config.model_type == "qwen3":
            q_norm, k_norm = (_norm_weight(weights, kernels, f"{attn}.{part}_norm", sizes.head) for part in "qk")
            self._head_norms = torch.stack([q_norm] * len(shard.heads) + [k_norm] * len(shard.kv_heads))

    def attend(self, x: Tensor, residual: Tensor, inputs: ModelInputs, rotation: tuple[Tensor, Tensor]) -> Tensor:
        """Run the layer as far as attention's output. `x` is what the layer before adds to `residual`."""
        pool, sizes, index = self._pool, self._pool.sizes, self._index
        pool.kernels.add_and_normalize(x, residual, self._attention_norm, sizes.epsilon)
        qkv = self._qkv(x).view(x.shape[0], -1, sizes.head)
        if self._head_norms is not None:
            normed = qkv[:, : len(self._head_norms)]
            torch.mul(torch.rms_norm(normed, [sizes.head], eps=sizes.epsilon), self._head_norms, out=normed)
        queries = pool.kernels.rotate_and_store(qkv, *rotation, inputs.slots, pool.keys[index], pool.values[index])
        return pool.attend(index, queries, inputs.attention_metadata, sizes.head**-0.5).flatten(1)

    def feed_forward(self, attended: Tensor, residual: Tensor) -> Tensor:
        """Run the output projection and the MLP. Returns what this layer has yet to add to `residual`."""
        start_all_reduce = self._tp_group.start_all_reduce
        if not self._tp_group.overlaps:
            return start_all_reduce(self._mlp(start_all_reduce(self._out(attended))(), residual))()
        sums = [start_all_reduce(self._out(half)) for half in attended.chunk(2)]
        sums = [
            start_all_reduce(self._mlp(finish(), half)) for finish, half in zip(sums, residual.chunk(2), strict=True)
        ]
        return torch.cat([finish() for finish in sums])

    def _mlp(self, x: Tensor, residual: Tensor) -> Tensor:
        self._pool.kernels.add_and_normalize(x, residual, self._mlp_norm, self._pool.sizes.epsilon)
        return self._down(self._gated(x))


class LlamaModel:
    """One rank's shard of the model. It has logits for the first `vocabulary_size` tokens, and only on rank 0."""

    def __init__(
        self, checkpoint: Checkpoint, vocabulary_size: int, pool: KVPool, tp_group: TensorParallelGroup
    ) -> None:
        self.pool, self._tp_group = pool, tp_group
        config, weights, kernels = checkpoint.config, checkpoint.weights(), pool.kernels
        sizes = ModelDimensions.of(config)
        indexes = tqdm(range(sizes.layers), "Loading weights", unit="layer", disable=bool(tp_group.rank) or None)
        self._layers = [_DecoderLayer(config, weights, pool, tp_group, index) for index in indexes]
        self._norm = _norm_weight(weights, kernels, "model.norm", sizes.hidden)
        self._embedding = weights.get("model.embed_tokens.weight", config.vocab_size, sizes.hidden).to(kernels.device)
        if not tp_group.rank:
            is_tied = config.tie_word_embeddings and "lm_head.weight" not in weights
            head = self._embedding if is_tied else weights.get("lm_head.weight", config.vocab_size, sizes.hidden)
            self._head = LMHead(head, vocabulary_size, kernels, is_tied=is_tied)
            check_all_used(weights.unread)  # The other ranks leave the head and some biases to this one.
        frequencies, self._rope_scale = _rope(config, sizes.head)
        self._frequencies = frequencies.to(kernels.device)

    def forward(self, inputs: ModelInputs, wanted: Tensor | None) -> Tensor:
        kernels, angles = self.pool.kernels, inputs.positions[:, None] * self._frequencies
        rotation = angles.cos() * self._rope_scale, angles.sin() * self._rope_scale
        x = self._embedding.index_select(0, inputs.tokens).to(kernels.activation_dtype)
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

    def all_reduces(self, rows: int, wanted: int) -> list[AllReduce]:
        hidden, dtype = self.pool.sizes.hidden, self.pool.kernels.activation_dtype

        def of_layer(count: int) -> list[AllReduce]:
            parts = (count - count // 2, count // 2) if self._tp_group.overlaps else (count,)
            return 2 * [AllReduce(part * hidden, dtype) for part in parts if part]

        return of_layer(rows) * (len(self._layers) - 1) + of_layer(wanted)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def host_logits(self, hidden: Tensor, narrow: Mapping[int, Ints]) -> HostLogits:
        return self._head.rows(hidden, narrow)


def _norm_weight(weights: Weights, kernels: Kernels, name: str, size: int) -> Tensor:
    return weights.get(f"{name}.weight", size).to(kernels.device, kernels.activation_dtype)


def _rope(config: Any, head: int) -> tuple[Tensor, float]:
    """Return RoPE's inverse frequencies, and the factor on its sines and cosines."""
    parameters = config.rope_parameters
    if parameters["rope_type"] == "default":
        return 1 / parameters["rope_theta"] ** (torch.arange(0, head, 2) / head), 1.0
    return ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
