"""Qwen3.5, 3.6 and 3.8, dense and with experts."""

from typing import Any

import torch
from torch import Tensor

from decode_service.layers.attention import Attention
from decode_service.layers.experts import Experts, ExpertWeights, SoftmaxRouter
from decode_service.layers.inputs import ModelInputs
from decode_service.layers.linear import Linear, Sharded
from decode_service.layers.loader import Loader
from decode_service.layers.mlp import MLP
from decode_service.layers.norm import RMSNorm
from decode_service.layers.recurrent import GatedDeltaNet
from decode_service.layers.rotary import Rotate
from decode_service.models.decoder import DecoderLayer, DecoderModel, FeedForward, Mixer


class _GatedAttention(Attention):
    """Attention in which a gate follows each head's query, and its sigmoid scales that head's output."""

    def projections(self, q: Sharded, k: Sharded, v: Sharded) -> list[Sharded]:
        return [Sharded(q.name, 2 * q.size, slice(2 * q.own.start, 2 * q.own.stop)), k, v]

    def __call__(self, x: Tensor, rotate: Rotate, inputs: ModelInputs) -> Tensor:
        pairs, keys_and_values = self.project(x, inputs).tensor_split([2 * self.heads.queries], 1)
        out = self.attend(torch.cat([pairs[:, ::2], keys_and_values], 1), rotate, inputs)
        return out.mul_(pairs[:, 1::2].sigmoid()).flatten(1)


class Qwen35Model(DecoderModel):
    """A decoder in which most layers have a gated delta net, and the others gated attention."""

    has_partial_rope = True

    @classmethod
    def computes(cls, config: Any) -> bool:
        activations = {config.hidden_act, getattr(config, "output_gate_type", None)}  # The delta net has only SiLU.
        return super().computes(config) and activations <= {"silu", "swish", None}

    def layer(self, loader: Loader, index: int) -> DecoderLayer:
        return DecoderLayer(
            attention_norm=self.norm(loader / "input_layernorm"),
            attention=self._mixer(loader, index),
            mlp_norm=self.norm(loader / "post_attention_layernorm"),
            mlp=self.mlp(loader / "mlp"),
        )

    def mlp(self, loader: Loader) -> FeedForward:
        """Load a layer's MLP."""
        return MLP(loader, loader.sizes.inner, self.activation)

    def norm(self, loader: Loader, size: int | None = None) -> RMSNorm:
        return RMSNorm(loader, size, offset=1)

    def _mixer(self, layer: Loader, index: int) -> Mixer:
        config, loader, has_bias = self.config, layer / "self_attn", self.config.attention_bias
        if config.layer_types[index] == "linear_attention":
            return GatedDeltaNet(layer / "linear_attn", config.linear_num_key_heads, config.linear_num_value_heads)
        norms = [self.norm(loader / name, loader.sizes.head) for name in ("q_norm", "k_norm")]
        return _GatedAttention(loader, self.rope, qkv_bias=has_bias, out_bias=has_bias, head_norms=norms)


class Qwen35MoeModel(Qwen35Model):
    """A Qwen3.5 with experts, beside one that all rows pass under a gate."""

    def mlp(self, loader: Loader) -> FeedForward:
        config, kernels = self.config, loader.kernels
        router = SoftmaxRouter(loader, "gate", config.num_experts, config.num_experts_per_tok)
        experts = Experts(kernels, router, ExpertWeights.load(loader / "experts", config.num_experts), self.activation)
        shared = MLP(loader / "shared_expert", config.shared_expert_intermediate_size, self.activation)
        gate = Linear(kernels, [loader.weight("shared_expert_gate", 1, loader.sizes.hidden)])
        return lambda x, adapters: experts(x, adapters).addcmul_(shared(x, adapters), gate(x).sigmoid_())
