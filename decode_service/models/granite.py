"""Granite 3, its mixtures of experts, and those of Granite 4 that have no Mamba layers."""

from functools import cached_property

from torch import Tensor

from decode_service.layers.attention import Attention
from decode_service.layers.experts import Experts, ExpertWeights, SoftmaxRouter
from decode_service.layers.loader import Loader
from decode_service.layers.mlp import MLP, Projections
from decode_service.layers.rotary import RotaryEmbedding
from decode_service.models.decoder import DecoderLayer, FeedForward, Scales
from decode_service.models.llama import LlamaModel

_SHARED_NAMES = Projections(gate="input_linear", up="input_linear", down="output_linear")


class GraniteModel(LlamaModel):
    """A Llama with fixed factors on its embedding, its scores, its logits, and what each block adds to the residual."""

    def layer(self, loader: Loader, index: int) -> DecoderLayer:
        return super().layer(loader, index)._replace(after_attention=self._damp, after_mlp=self._damp)

    def attention(self, loader: Loader, index: int) -> Attention:
        has_bias, scale = self.config.attention_bias, self.config.attention_multiplier
        return Attention(loader, self.rope, qkv_bias=has_bias, out_bias=has_bias, scale=scale)

    def scales(self) -> Scales:
        return Scales(embedding=self.config.embedding_multiplier, logits=1 / self.config.logits_scaling)

    def _damp(self, x: Tensor) -> Tensor:
        return x.mul_(self.config.residual_multiplier)


class GraniteMoeModel(GraniteModel):
    """A Granite with experts in every layer."""

    def mlp(self, layer: Loader, index: int) -> FeedForward:
        block, count = layer / "block_sparse_moe", self.config.num_local_experts
        if "router.weight" in block:  # Transformers can also write its own names.
            router, weights = "router", ExpertWeights.load(block / "experts", count)
        else:
            router = "router.layer"
            weights = ExpertWeights.stacked(block, count, "input_linear.weight", "output_linear.weight")
        route = SoftmaxRouter(block, router, count, self.config.num_experts_per_tok)
        return Experts(layer.kernels, route, weights, self.activation)


class Granite4Model(GraniteMoeModel):
    """A Granite with an MLP that all rows pass, beside any experts. It may have no position embedding."""

    def mlp(self, layer: Loader, index: int) -> FeedForward:
        shared = MLP(layer / "shared_mlp", self.config.shared_intermediate_size, self.activation, _SHARED_NAMES)
        if not self.config.num_local_experts:
            return shared
        experts = super().mlp(layer, index)
        return lambda x, adapters: experts(x, adapters).add_(shared(x, adapters))

    @cached_property
    def rope(self) -> RotaryEmbedding:
        has_rope = self.config.position_embedding_type == "rope"
        return RotaryEmbedding.of(self.loader) if has_rope else RotaryEmbedding.still(self.loader)
