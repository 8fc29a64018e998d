"""Phi-3 and Phi-4."""

from decode_service.layers.attention import Attention
from decode_service.layers.loader import Loader
from decode_service.layers.mlp import MLP, Projections
from decode_service.models.decoder import FeedForward
from decode_service.models.llama import LlamaModel

_NAMES = Projections(gate="gate_up_proj", up="gate_up_proj")


class Phi3Model(LlamaModel):
    """A Llama that stores its projections fused, and whose RoPE may turn only the start of a head."""

    has_partial_rope = True

    def attention(self, loader: Loader, index: int) -> Attention:
        return Attention(loader, self.rope, fused_as="qkv_proj")

    def mlp(self, layer: Loader, index: int) -> FeedForward:
        return MLP(layer / "mlp", layer.sizes.inner, self.activation, _NAMES)
