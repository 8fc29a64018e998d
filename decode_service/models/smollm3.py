"""SmolLM3."""

from functools import cached_property

from decode_service.layers.attention import Attention
from decode_service.layers.loader import Loader
from decode_service.layers.rotary import RotaryEmbedding
from decode_service.models.llama import LlamaModel


class SmolLM3Model(LlamaModel):
    """A Llama in which some layers have no position embedding."""

    def attention(self, loader: Loader, index: int) -> Attention:
        rope = self.rope if self.config.no_rope_layers[index] else self._no_rope  # Despite the name, 1 means RoPE.
        return Attention(loader, rope, qkv_bias=self.config.attention_bias, out_bias=self.config.attention_bias)

    @cached_property
    def _no_rope(self) -> RotaryEmbedding:
        return RotaryEmbedding.still(self.loader)
