"""One decoder for the Llama, Mistral, Qwen2 and Qwen3 families, in float32."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from decode_service.kernels import linear, pointwise, rotary
from decode_service.model.batch import Batch
from decode_service.model.checkpoint import Checkpoint
from decode_service.model.pool import LayerPool, Pool, Reads
from decode_service.model.sizes import Sizes
from decode_service.model.weights import Weights
from shared.jit import Floats, Ints


class _Projection:
    """Matrices with one input, stacked into one product."""

    def __init__(self, kind: type[linear.Linear], weights: Weights, inputs: int, outputs: dict[str, int]) -> None:
        self._product = kind(torch.cat([weights.get(f"{name}.weight", size, inputs) for name, size in outputs.items()]))
        biases = [weights.get(f"{name}.bias", size) for name, size in outputs.items() if f"{name}.bias" in weights]
        self._bias = torch.cat(biases).float() if biases else None

    def __call__(self, x: Tensor) -> Tensor:
        return self._product(x) if self._bias is None else self._product(x).add_(self._bias)


class _Layer:
    def __init__(self, kind: type[linear.Linear], weights: Weights, name: str, sizes: Sizes, pool: LayerPool) -> None:
        self._sizes, self._pool = sizes, pool
        hidden, inner, queries, keys = sizes.hidden, sizes.inner, sizes.heads * sizes.head, sizes.kv_heads * sizes.head
        attn, mlp = f"{name}.self_attn", f"{name}.mlp"
        qkv = {f"{attn}.q_proj": queries, f"{attn}.k_proj": keys, f"{attn}.v_proj": keys}
        self._qkv = _Projection(kind, weights, hidden, qkv)
        self._out = _Projection(kind, weights, queries, {f"{attn}.o_proj": hidden})
        self._gate_up = _Projection(kind, weights, hidden, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner})
        self._down = _Projection(kind, weights, inner, {f"{mlp}.down_proj": hidden})
        self._attention_norm = weights.get(f"{name}.input_layernorm.weight", hidden).float().numpy()
        self._mlp_norm = weights.get(f"{name}.post_attention_layernorm.weight", hidden).float().numpy()
        self._head_norms = None
        if f"{attn}.q_norm.weight" in weights:
            q_norm, k_norm = (weights.get(f"{attn}.{part}_norm.weight", sizes.head).float() for part in "qk")
            self._head_norms = torch.stack([q_norm] * sizes.heads + [k_norm] * sizes.kv_heads)

    def attend(self, x: Tensor, residual: Floats, reads: Reads, rotation: tuple[Floats, Floats]) -> Tensor:
        """`x` is what the layer before adds to `residual`."""
        pointwise.add_and_normalize(x.numpy(), residual, self._attention_norm, self._sizes.epsilon)
        return self._attend(self._qkv(x), reads, rotation)

    def feed_forward(self, attended: Tensor, residual: Floats) -> Tensor:
        """Returns what this layer has yet to add to `residual`."""
        x = self._out(attended)
        pointwise.add_and_normalize(x.numpy(), residual, self._mlp_norm, self._sizes.epsilon)
        activations = torch.empty(x.shape[0], self._sizes.inner)
        pointwise.gated_silu(self._gate_up(x).numpy(), activations.numpy())
        return self._down(activations)

    def _attend(self, qkv: Tensor, reads: Reads, rotation: tuple[Floats, Floats]) -> Tensor:
        sizes, pool = self._sizes, self._pool
        qkv = qkv.view(len(qkv), -1, sizes.head)
        if self._head_norms is not None:
            normed = qkv[:, : len(self._head_norms)]
            normed.copy_(torch.rms_norm(normed, [sizes.head], eps=sizes.epsilon) * self._head_norms)
        queries = torch.empty(len(qkv), sizes.heads, sizes.width).numpy()
        rotary.rotate_and_store(qkv.numpy(), *rotation, reads.batch.slots, pool.keys, pool.values, queries)
        return pool.attend(queries, reads, sizes.head**-0.5).flatten(1).contiguous()


class Decoder:
    """It has logits for the first `vocabulary_size` tokens only."""

    def __init__(
        self, checkpoint: Checkpoint, vocabulary_size: int, pool: Pool, kind: type[linear.Linear] | None = None
    ) -> None:
        config, weights = checkpoint.config, Weights(checkpoint.folder)
        self._sizes = sizes = Sizes.of(config)
        self._pool = pool
        self.kind = kind or linear.fastest(weights.get("model.layers.0.mlp.up_proj.weight", sizes.inner, sizes.hidden))
        self._embedding = weights.get("model.embed_tokens.weight", config.vocab_size, sizes.hidden)
        self._layers = [
            _Layer(self.kind, weights, f"model.layers.{index}", sizes, pool.layers[index])
            for index in tqdm(range(sizes.layers), "Loading weights", unit="layer")
        ]
        self._norm = weights.get("model.norm.weight", sizes.hidden).float().numpy()
        self._is_tied = tied = config.tie_word_embeddings and "lm_head.weight" not in weights
        head = self._embedding if tied else weights.get("lm_head.weight", config.vocab_size, sizes.hidden)
        self._head = self.kind(head[:vocabulary_size])
        self._vocabulary_size = min(vocabulary_size, len(head))
        self._frequencies, self._rope_scale = _rope(config, sizes.head)

    def __call__(self, batch: Batch) -> Floats:
        """The logits of the wanted rows."""
        x = self._embedding[batch.tokens].float()
        residual = torch.zeros_like(x).numpy()
        angles = torch.from_numpy(batch.positions)[:, None] * self._frequencies
        rotation = (angles.cos() * self._rope_scale).numpy(), (angles.sin() * self._rope_scale).numpy()
        reads = self._pool.reads(batch)
        *layers, last = self._layers
        for layer in layers:
            x = layer.feed_forward(layer.attend(x, residual, reads, rotation), residual)
        # Of the rows that need no logits, the last layer has only to store the keys and values.
        x, residual = last.attend(x, residual, reads, rotation)[batch.wanted], residual[batch.wanted]
        x = last.feed_forward(x, residual)
        pointwise.add_and_normalize(x.numpy(), residual, self._norm, self._sizes.epsilon)
        return self._logits(x, batch.narrow) if batch.narrow and self._is_tied else self._head(x).numpy()

    def _logits(self, x: Tensor, narrow: dict[int, Ints]) -> Floats:
        """The head's layout cannot give single tokens, but a tied embedding can."""
        wide = [row for row in range(len(x)) if row not in narrow]
        logits = np.zeros((len(x), self._vocabulary_size), np.float32)
        if wide:
            logits[wide] = self._head(x[wide]).numpy()
        for row, tokens in narrow.items():
            logits[row, tokens] = (self._embedding[tokens].float() @ x[row]).numpy()
        return logits


def _rope(config: Any, head: int) -> tuple[Tensor, float]:
    parameters = config.rope_parameters
    if parameters["rope_type"] == "default":
        return 1 / parameters["rope_theta"] ** (torch.arange(0, head, 2) / head), 1.0
    return ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
