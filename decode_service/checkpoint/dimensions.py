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

    @classmethod
    def of(cls, config: Any) -> "ModelDimensions":
        """Read the sizes from a transformers configuration. Only `LlamaModel` needs `inner` and `epsilon`."""
        heads, hidden, layers = config.num_attention_heads, config.hidden_size, config.num_hidden_layers
        head = getattr(config, "head_dim", None) or hidden // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        # A stray key in config.json means nothing to an architecture that has no such setting.
        window = config.sliding_window if hasattr(type(config), "sliding_window") else None
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * layers
        windows = tuple(window if kind == "sliding_attention" else None for kind in kinds)
        inner, epsilon = getattr(config, "intermediate_size", 0), getattr(config, "rms_norm_eps", 0)
        return cls(layers, hidden, inner, heads, kv_heads, head, epsilon, windows)
