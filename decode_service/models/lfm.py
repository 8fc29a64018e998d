"""Liquid's LFM2 and 2.5, dense and with experts, and LFM3."""

from typing import Any

from torch import Tensor

from decode_service.layers.attention import Attention
from decode_service.layers.experts import Experts, ExpertWeights, Router
from decode_service.layers.inputs import ModelInputs
from decode_service.layers.linear import ColumnParallelLinear, Linear, Sharded
from decode_service.layers.loader import Loader
from decode_service.layers.mlp import MLP, NUMBERED_NAMES
from decode_service.layers.recurrent import ShortConvolution
from decode_service.layers.rotary import RotaryEmbedding, Rotate
from decode_service.models.decoder import DecoderLayer, DecoderModel, FeedForward


class Lfm2Model(DecoderModel):
    """A decoder in which most layers have a short convolution, and the others attention."""

    final_norm = "model.embedding_norm"

    def layer(self, loader: Loader, index: int) -> DecoderLayer:
        is_convolution = self.config.layer_types[index] == "conv"
        return DecoderLayer(
            attention_norm=self.norm(loader / "operator_norm"),
            attention=ShortConvolution(loader / "conv", has_bias=self.config.conv_bias)
            if is_convolution
            else self.attention(loader / "self_attn", index),
            mlp_norm=self.norm(loader / "ffn_norm"),
            mlp=self.mlp(loader / "feed_forward", index),
        )

    def attention(self, loader: Loader, index: int) -> Attention:
        """Load a layer's attention."""
        norms = [self.norm(loader / name, loader.sizes.head) for name in ("q_layernorm", "k_layernorm")]
        return Attention(loader, self.rope, head_norms=norms, out_name="out_proj")

    def mlp(self, loader: Loader, index: int) -> FeedForward:
        """Load a layer's MLP. LFM2's configuration gives the size that one without a gate would have."""
        config, inner = self.config, loader.sizes.inner
        if config.model_type == "lfm2" and config.block_auto_adjust_ff_dim:
            inner = 2 * inner // 3
            if config.block_ffn_dim_multiplier is not None:
                inner = int(config.block_ffn_dim_multiplier * inner)
                inner += -inner % config.block_multiple_of
        return MLP(loader, inner, self.activation, NUMBERED_NAMES)


class Lfm2MoeModel(Lfm2Model):
    """An LFM2 with experts in all but its first layers."""

    def mlp(self, loader: Loader, index: int) -> FeedForward:
        if index < self.config.num_dense_layers:
            return super().mlp(loader, index)
        weights = ExpertWeights.load(loader / "experts", self.config.num_experts, NUMBERED_NAMES)
        return Experts(loader.kernels, self._router(loader), weights, self.activation)

    def _router(self, loader: Loader) -> Router:
        """Load a router that weighs experts by a sigmoid. A bias sways which are chosen, but not their weights."""
        config, count = self.config, self.config.num_experts
        linear = Linear(loader.kernels, [loader.weight("gate", count, loader.sizes.hidden)])
        bias = loader.vector("expert_bias", count) if config.use_expert_bias else 0

        def route(x: Tensor) -> tuple[Tensor, Tensor]:
            scores = linear(x).float().sigmoid()
            shares = scores.gather(1, chosen := (scores + bias).topk(config.num_experts_per_tok).indices)
            shares = shares / (shares.sum(1, keepdim=True) + 1e-6) if config.norm_topk_prob else shares
            return shares * config.routed_scaling_factor, chosen

        return route


class _HeadGatedAttention(Attention):
    """Attention in which the sigmoid of one number scales each head's output."""

    def __init__(self, loader: Loader, rope: RotaryEmbedding, **options: Any) -> None:
        super().__init__(loader, rope, **options)
        name = "g_proj" if "g_proj.weight" in loader else "gate_proj"  # Transformers can write either.
        gate = Sharded.of(name, loader.sizes.heads, loader.tp_group.shard(loader.sizes).heads)
        self._gate = ColumnParallelLinear(loader, loader.sizes.hidden, [gate])

    def __call__(self, x: Tensor, rotate: Rotate, inputs: ModelInputs) -> Tensor:
        out = self.attend(self.project(x, inputs), rotate, inputs)
        return out.mul_(self._gate(x, inputs.adapters).sigmoid_()[:, :, None]).flatten(1)


class Lfm3Model(Lfm2Model):
    """An LFM2 with windows, a gate on each head, and norms on the outputs of both halves of a layer."""

    def layer(self, loader: Loader, index: int) -> DecoderLayer:
        layer = super().layer(loader, index)
        if not self.config.use_sandwich_norm:
            return layer
        after_attention, after_mlp = self.norm(loader / "post_operator_norm"), self.norm(loader / "post_ffn_norm")
        return layer._replace(after_attention=after_attention, after_mlp=after_mlp)

    def attention(self, loader: Loader, index: int) -> Attention:
        kind, has_bias = (
            _HeadGatedAttention if self.config.use_attention_gate else Attention,
            self.config.attention_bias,
        )
        norms = [self.norm(loader / name, loader.sizes.head) for name in ("q_norm", "k_norm")]
        return kind(loader, self.rope_of(loader, index), qkv_bias=has_bias, out_bias=has_bias, head_norms=norms)
