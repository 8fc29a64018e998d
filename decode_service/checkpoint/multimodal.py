"""Finds the text model inside a multimodal checkpoint: its configuration, and the names of its tensors.

On text alone, each of these wrappers computes just its text model, and a RoPE with three axes is the ordinary one.
"""

import re
from typing import Any

# The types of text model that each wrapper may hold.
WRAPPERS = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "gemma4_unified": ("gemma4_unified_text",),
    "mistral3": ("mistral", "ministral3"),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
    "qwen3_vl": ("qwen3_vl_text",),
    "qwen3_vl_moe": ("qwen3_vl_moe_text",),
}

_OTHER_PARTS = re.compile(
    r"(model\.)?(visual|(vision|audio)_(tower|embedder)|embed_(vision|audio)|multi_modal_projector|mtp)\."
)
_HEAD, _BODY = re.compile(r"^language_model\.(?=lm_head)"), re.compile(r"^(model\.)?language_model\.(model\.)?")


def text_config(config: Any) -> Any:
    """Return the configuration of a wrapper's text model, with the settings that the wrapper holds for it.

    Its `wrapper_type` names the wrapper. Any other configuration is returned as it is.
    """
    text = config.get_text_config()
    if text.model_type not in WRAPPERS.get(config.model_type, ()):
        return config
    for key, value in vars(config).items():
        if value and (key in ("dtype", "eos_token_id", "tie_word_embeddings") or re.search("quant|compression", key)):
            setattr(text, key, value)
    text.wrapper_type = config.model_type
    return text


def text_name(name: str) -> str | None:
    """Return the name that a tensor or a module has in the text model alone.

    It is None for one that serves only images or sound, or the checkpoint's own drafter.
    """
    return None if _OTHER_PARTS.match(name) else _BODY.sub("model.", _HEAD.sub("", name))
