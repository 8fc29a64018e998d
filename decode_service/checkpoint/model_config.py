"""Reads config.json, and refuses a model that it shows would be served wrongly. No weights are needed for that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from decode_service.checkpoint.rope import check_rope

_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "rope_parameters", "rope_scaling")


def read_config(folder: Path, overrides: Mapping[str, Any]) -> Any:
    """Load a model's configuration with `--hf-overrides` applied. Raises `ValueError` if it cannot be served."""
    if not (folder / "config.json").exists():
        hint = "; params.json is not read, so take a copy in transformers' layout" * (folder / "params.json").exists()
        raise ValueError(f"it has no config.json{hint}")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if overrides:
        config = _overridden(config, folder, overrides)
    _check_architecture(config)
    check_rope(config)
    return config


def _overridden(config: Any, folder: Path, overrides: Mapping[str, Any]) -> Any:
    """Build the configuration again from its file, so that settings which derive from others follow them."""
    if unknown := [name for name in overrides if name not in _ROPE_KEYS and not hasattr(config, name)]:
        raise ValueError(f"--hf-overrides sets {unknown[0]}, which a {config.model_type} does not have")
    settings = config.get_config_dict(folder)[0] | dict(overrides)
    if overrides.keys() & _ROPE_KEYS:
        # RoPE has an old spelling and a new one, and the file may have either. A new scaling keeps the old base.
        own = getattr(config, "rope_parameters", None) or {}
        scaling = overrides.get("rope_parameters", overrides.get("rope_scaling", own)) or {}
        base, new_base = ({key: one[key] for key in _ROPE_KEYS[:2] if key in one} for one in (own, overrides))
        settings.pop("rope_scaling", None)
        settings["rope_parameters"] = base | scaling | new_base
    return type(config).from_dict(settings)


def _check_architecture(config: Any) -> None:
    name = config.model_type
    model: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if model is None or config.is_encoder_decoder or config.get_text_config() is not config:
        raise ValueError(f"its architecture, {name}, is not a text-only decoder")
    if not model.is_backend_compatible():
        raise ValueError(f"its architecture, {name}, does not use transformers' attention interface")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"its architecture, {name}, has {min(others)} layers, which are not supported")
    for needed in ("max_position_embeddings", "num_attention_heads", "hidden_size", "num_hidden_layers"):
        if not getattr(config, needed, None):
            raise ValueError(f"its architecture, {name}, has no {needed}")
