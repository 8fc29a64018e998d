"""Checks a model's kind of RoPE, and works out the context length that it allows.

A position's rotation must not depend on the other positions in its batch, or on how long its request later grows: keys
are rotated once, and then shared through the prefix cache.
"""

from typing import Any

_STATIC = ("default", "linear", "llama3", "yarn", "proportional", "longrope")  # Longrope is so once it has been pinned.


def check_rope(config: Any) -> None:
    """Raise `ValueError` unless the model's RoPE rotates each position in one fixed way."""
    for rope in _ropes(config):
        if rope["rope_type"] not in _STATIC:
            raise ValueError(f"its kind of RoPE, {rope['rope_type']}, is not supported")


def context_length(config: Any, asked: int | None) -> int:
    """Return the length that was asked for, or else the model's own. Raises `ValueError` if it asks too much."""
    usual = longest = config.max_position_embeddings
    match _ropes(config):
        case [{"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}] if factor:
            usual = longest = max(longest, int(factor * original))  # Not every config.json has been scaled.
        case [{"rope_type": "linear", "factor": factor}]:
            longest = int(factor * longest)  # Nothing tells whether this one has, so only the user can say.
        case [{"rope_type": "longrope", "original_max_position_embeddings": original}]:
            usual = original  # The long factors make short texts worse.
    if asked and asked > longest:
        raise ValueError(f"--max-model-len {asked} is more than its {longest} tokens")
    return int(asked or usual)


def pin_longrope(config: Any, context: int) -> None:
    """Give every position the factors that suit a text of `context` tokens. Transformers would switch by the batch."""
    for rope in _ropes(config):
        if rope["rope_type"] == "longrope":
            kept = "long" if context > rope["original_max_position_embeddings"] else "short"
            for setting in ("factor", "mscale"):
                if f"{kept}_{setting}" in rope:
                    rope[f"short_{setting}"] = rope[f"long_{setting}"] = rope[f"{kept}_{setting}"]


def _ropes(config: Any) -> list[dict[str, Any]]:
    """List a model's RoPE settings. It has none, one, or one for each type of layer."""
    ropes = getattr(config, "rope_parameters", None) or {}
    return [rope for rope in (ropes, *ropes.values()) if isinstance(rope, dict) and "rope_type" in rope]
