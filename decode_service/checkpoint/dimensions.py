"""Reads a model's dimensions from its configuration."""

from typing import Any, NamedTuple


class ModelDimensions(NamedTuple):
    """A model's sizes, in one of its layers.

    `inner` is the MLP's intermediate size, `head` a head's size, and `epsilon` the RMS norm's.
    """

    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head: int
    epsilon: float
    window: int | None = None  # How many tokens a row can see.
    rotary_share: float = 1  # The part of a head that RoPE turns.
    expert_inner: int = 0  # An expert's intermediate size, if there are experts.
    taps: int = 0  # The width of a recurrent layer's convolution,
    state: tuple[int, int] = (0, 0)  # and the sizes of a key and of a value in its delta rule.

    @classmethod
    def of(cls, config: Any, layer: int = 0) -> "ModelDimensions":
        """Read the sizes from a transformers configuration. Only a `DecoderModel` needs more than attention's."""
        kinds = getattr(config, "layer_types", None)
        # A stray key in config.json means nothing to an architecture that has no such setting.
        has_window = hasattr(type(config), "sliding_window") and (not kinds or kinds[layer] == "sliding_attention")
        config = config.per_layer_config[layer] if config.is_heterogeneous else config

        def first(*names: str) -> Any:
            return next((value for name in names if (value := getattr(config, name, None))), 0)

        heads, hidden, inner = config.num_attention_heads, config.hidden_size, first("intermediate_size")
        expert_inner = first("num_local_experts", "num_experts") and (first("moe_intermediate_size") or inner)
        return cls(
            layers=config.num_hidden_layers,
            hidden=hidden,
            inner=inner,
            heads=heads,
            kv_heads=first("num_key_value_heads") or heads,
            head=first("head_dim") or hidden // heads,
            epsilon=first("rms_norm_eps", "norm_eps"),
            window=config.sliding_window if has_window else None,
            rotary_share=(first("rope_parameters") or {}).get("partial_rotary_factor") or 1,
            expert_inner=expert_inner if isinstance(expert_inner, int) else 0,  # Some list one for each layer.
            taps=first("linear_conv_kernel_dim", "conv_L_cache"),
            state=(first("linear_key_head_dim"), first("linear_value_head_dim")),
        )

    @classmethod
    def distinct(cls, config: Any) -> list["ModelDimensions"]:
        """List the sizes of the layers that differ in more than their windows."""
        return [
            *dict.fromkeys(cls.of(config, layer)._replace(window=None) for layer in range(config.num_hidden_layers))
        ]

    @property
    def rotary_pairs(self) -> int:
        """How many pairs of a head's numbers RoPE turns."""
        return -(-int(self.head * self.rotary_share) // 2)
