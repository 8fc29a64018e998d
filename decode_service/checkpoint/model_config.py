"""Reads config.json, and refuses a model that it shows would be served wrongly. No weights are needed for that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from decode_service.checkpoint.multimodal import text_config
from decode_service.checkpoint.rope import check_rope

_ROPE_KEYS = ("rope_theta", "partial_rotary_factor", "rope_parameters", "rope_scaling")
_ATTENTION = {"full_attention", "sliding_attention"}
# The type of the layers that keep a state, in each family that has Guiderail's own code for them.
_RECURRENT = {
    "lfm2": "conv",
    "lfm2_moe": "conv",
    "lfm3": "conv",
    "qwen3_5_text": "linear_attention",
    "qwen3_5_moe_text": "linear_attention",
}


def read_config(folder: Path, overrides: Mapping[str, Any]) -> Any:
    """Load a text model's configuration with `--hf-overrides` applied. Raises `ValueError` if it cannot be served."""
    if not (folder / "config.json").exists():
        hint = "; params.json is not read, so take a copy in transformers' layout" * (folder / "params.json").exists()
        raise ValueError(f"it has no config.json{hint}")
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if overrides:
        config = _overridden(config, folder, overrides)
    config = text_config(config)
    _check_architecture(config)
    check_rope(config)
    return config


def needs_own_code(config: Any) -> bool:
    """Tell whether transformers' own layers cannot stand in for a model's, since it is wrapped or recurrent."""
    return hasattr(config, "wrapper_type") or config.model_type in _RECURRENT


def _overridden(config: Any, folder: Path, overrides: Mapping[str, Any]) -> Any:
    """Build the configuration again from its file, so that settings which derive from others follow them."""
    settings = config.get_config_dict(folder)[0]
    if (text := config.get_text_config()) is getattr(config, "text_config", None):  # vLLM takes them under this key.
        own = {name: value for name, value in overrides.items() if name != "text_config"} | overrides.get(
            "text_config", {}
        )
        return type(config).from_dict(settings | {"text_config": _merged(text, settings.get("text_config", {}), own)})
    return type(config).from_dict(_merged(config, settings, overrides))


def _merged(config: Any, stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := [name for name in overrides if name not in (*_ROPE_KEYS, *stored) and not hasattr(config, name)]:
        raise ValueError(f"--hf-overrides sets {unknown[0]}, which a {config.model_type} does not have")
    settings = {**stored, **overrides}
    if overrides.keys() & _ROPE_KEYS:
        # RoPE has an old spelling and a new one, and the file may have either. A new scaling keeps the old base.
        own = getattr(config, "rope_parameters", None) or {}
        if any(isinstance(one, Mapping) for one in own.values()):  # As Gemma 3 has.
            if flat := overrides.keys() & {*_ROPE_KEYS} - {"rope_parameters"}:
                raise ValueError(f"its RoPE goes by the type of layer, so set rope_parameters in place of {min(flat)}")
            return settings
        scaling = overrides.get("rope_parameters", overrides.get("rope_scaling", own)) or {}
        base, new_base = ({key: one[key] for key in _ROPE_KEYS[:2] if key in one} for one in (own, overrides))
        settings.pop("rope_scaling", None)
        settings["rope_parameters"] = base | scaling | new_base
    return settings


def _check_architecture(config: Any) -> None:
    name = config.model_type
    if not needs_own_code(config):
        model: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        if model is None or config.is_encoder_decoder or config.get_text_config() is not config:
            raise ValueError(
                f"its architecture, {name}, is not a text-only decoder, nor a multimodal model that is supported"
            )
        if not model.is_backend_compatible():
            raise ValueError(f"its architecture, {name}, does not use transformers' attention interface")
    if others := set(getattr(config, "layer_types", None) or ()) - {*_ATTENTION, _RECURRENT.get(name)}:
        raise ValueError(f"its architecture, {name}, has {min(others)} layers, which are not supported")
    if hasattr(type(config), "kv_lora_rank"):
        raise ValueError(f"its architecture, {name}, has latent attention, which is not supported")
    for needed in ("max_position_embeddings", "num_attention_heads", "hidden_size", "num_hidden_layers"):
        if not getattr(config, needed, None):
            raise ValueError(f"its architecture, {name}, has no {needed}")
