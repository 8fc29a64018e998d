"""Qwen2, Qwen3, and Qwen3's mixture of experts. Qwen3-VL's text models are the last two."""

from decode_service.layers.attention import Attention
from decode_service.layers.experts import Experts, ExpertWeights, SoftmaxRouter
from decode_service.layers.loader import Loader
from decode_service.models.decoder import FeedForward
from decode_service.models.llama import LlamaModel


class Qwen2Model(LlamaModel):
    """A Llama with biases on its queries, keys and values."""

    def attention(self, loader: Loader, index: int) -> Attention:
        return Attention(loader, self.rope, qkv_bias=True, out_bias=getattr(self.config, "attention_bias", False))


class Qwen3Model(LlamaModel):
    """A Llama that normalizes each head's query and key."""

    def attention(self, loader: Loader, index: int) -> Attention:
        has_bias, size = self.config.attention_bias, loader.sizes.head
        norms = self.norm(loader / "q_norm", size), self.norm(loader / "k_norm", size)
        return Attention(loader, self.rope, qkv_bias=has_bias, out_bias=has_bias, head_norms=norms)


class Qwen3MoeModel(Qwen3Model):
    """A Qwen3 with experts in some or all of its layers."""

    def mlp(self, layer: Loader, index: int) -> FeedForward:
        config = self.config
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step or not config.num_experts:
            return super().mlp(layer, index)
        count, renormalizes = config.num_experts, getattr(config, "norm_topk_prob", True)
        router = SoftmaxRouter(layer, "mlp.gate", count, config.num_experts_per_tok, renormalizes=renormalizes)
        return Experts(layer.kernels, router, ExpertWeights.load(layer / "mlp.experts", count), self.activation)
