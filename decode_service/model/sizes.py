"""A model's dimensions."""

from typing import Any, NamedTuple

from decode_service.kernels.attention import STRIP


class Sizes(NamedTuple):
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head: int
    epsilon: float

    @classmethod
    def of(cls, config: Any) -> "Sizes":
        heads, hidden = config.num_attention_heads, config.hidden_size
        head = getattr(config, "head_dim", None) or hidden // heads
        layers, inner = config.num_hidden_layers, config.intermediate_size
        return cls(layers, hidden, inner, heads, config.num_key_value_heads, head, config.rms_norm_eps)

    @property
    def width(self) -> int:
        """A head's size in the KV pool."""
        return self.head + -self.head % STRIP

    @property
    def bytes_per_slot(self) -> int:
        return 2 * self.layers * self.kv_heads * self.width * 4
