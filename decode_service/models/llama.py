"""Llama and Mistral. Most other families replace one of its parts."""

from decode_service.layers.attention import Attention
from decode_service.layers.loader import Loader
from decode_service.layers.mlp import MLP
from decode_service.models.decoder import DecoderLayer, DecoderModel, FeedForward


class LlamaModel(DecoderModel):
    """Attention with RoPE and a gated MLP, each after an RMS norm."""

    def layer(self, loader: Loader, index: int) -> DecoderLayer:
        return DecoderLayer(
            attention_norm=self.norm(loader / "input_layernorm"),
            attention=self.attention(loader / "self_attn", index),
            mlp_norm=self.norm(loader / "post_attention_layernorm"),
            mlp=self.mlp(loader, index),
        )

    def attention(self, loader: Loader, index: int) -> Attention:
        """Load a layer's attention."""
        has_bias = getattr(self.config, "attention_bias", False)
        return Attention(loader, self.rope, qkv_bias=has_bias, out_bias=has_bias)

    def mlp(self, layer: Loader, index: int) -> FeedForward:
        """Load what follows attention in a layer."""
        return MLP(layer / "mlp", layer.sizes.inner, self.activation, has_bias=getattr(self.config, "mlp_bias", False))
