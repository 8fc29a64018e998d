"""Reads a model's dimensions from its configuration."""

from typing import Any, NamedTuple


class ModelDimensions(NamedTuple):
    """A model's sizes. `inner` is the MLP's intermediate size, `head` a head's size, and `epsilon` the RMS norm's."""

    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head: int
    epsilon: float
    windows: tuple[int | None, ...]  # For each layer, how many tokens a row can see.
    rotary_share: float = 1  # The part of a head that RoPE turns.
    expert_inner: int = 0  # An expert's intermediate size, if there are experts.

    @classmethod
    def of(cls, config: Any) -> "ModelDimensions":
        """Read the sizes from a transformers configuration. Only a `DecoderModel` needs more than attention's."""
        heads, hidden, layers = config.num_attention_heads, config.hidden_size, config.num_hidden_layers
        head = getattr(config, "head_dim", None) or hidden // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        # A stray key in config.json means nothing to an architecture that has no such setting.
        window = config.sliding_window if hasattr(type(config), "sliding_window") else None
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
        windows = tuple(window if kind == "sliding_attention" else None for kind in kinds)
        inner, epsilon = getattr(config, "intermediate_size", 0), getattr(config, "rms_norm_eps", 0)
        rotary_share = (getattr(config, "rope_parameters", None) or {}).get("partial_rotary_factor") or 1
        has_experts = getattr(config, "num_local_experts", 0) or getattr(config, "num_experts", 0)
        expert_inner = getattr(config, "moe_intermediate_size", inner) if has_experts else 0
        expert_inner = expert_inner if isinstance(expert_inner, int) else 0  # Some list one for each layer.
        return cls(layers, hidden, inner, heads, kv_heads, head, epsilon, windows, rotary_share, expert_inner)

    @property
    def rotary_pairs(self) -> int:
        """How many pairs of a head's numbers RoPE turns."""
        return -(-int(self.head * self.rotary_share) // 2)
