"""Gemma 2, and Gemma 3's text model."""

from typing import Any

from decode_service.layers.attention import Attention
from decode_service.layers.loader import Loader
from decode_service.layers.mlp import MLP
from decode_service.layers.norm import RMSNorm
from decode_service.models.decoder import DecoderLayer, DecoderModel, Scales


class Gemma2Model(DecoderModel):
    """A decoder with norms on both sides of attention and the MLP, and soft caps on scores and logits."""

    activation_key = "hidden_activation"

    @classmethod
    def computes(cls, config: Any) -> bool:
        return super().computes(config) and not config.use_bidirectional_attention

    def layer(self, loader: Loader, index: int) -> DecoderLayer:
        return DecoderLayer(
            attention_norm=self.norm(loader / "input_layernorm"),
            attention=self.attention(loader / "self_attn", index),
            after_attention=self.norm(loader / "post_attention_layernorm"),
            mlp_norm=self.norm(loader / "pre_feedforward_layernorm"),
            mlp=MLP(loader / "mlp", loader.sizes.inner, self.activation),
            after_mlp=self.norm(loader / "post_feedforward_layernorm"),
        )

    def attention(self, loader: Loader, index: int) -> Attention:
        """Load a layer's attention."""
        return Attention(loader, self.rope, cap=self.config.attn_logit_softcapping, **self._attention_options)

    def norm(self, loader: Loader, size: int | None = None) -> RMSNorm:
        return RMSNorm(loader, size, offset=1)

    def scales(self) -> Scales:
        return Scales(embedding=self.config.hidden_size**0.5, cap=self.config.final_logit_softcapping)

    @property
    def _attention_options(self) -> dict[str, Any]:
        has_bias = self.config.attention_bias
        return {"qkv_bias": has_bias, "out_bias": has_bias, "scale": self.config.query_pre_attn_scalar**-0.5}


class Gemma3Model(Gemma2Model):
    """A Gemma 2 that normalizes queries and keys in place of capping scores. Windowed layers have their own RoPE."""

    def attention(self, loader: Loader, index: int) -> Attention:
        norms = [self.norm(loader / name, loader.sizes.head) for name in ("q_norm", "k_norm")]
        return Attention(loader, self.rope_of(loader, index), head_norms=norms, **self._attention_options)
