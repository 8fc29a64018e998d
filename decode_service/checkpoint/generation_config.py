"""Reads generation_config.json: the tokens that end a reply, and how the model's makers would have it sampled."""

import json
from pathlib import Path
from typing import Any

from decode_service.config import ModelOptions
from guiderail_shared.runtime.errors import StartupError

_NAME = "generation_config.json"
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_FIELDS = {name: name for name in ("temperature", "top_p", "top_k", "min_p", *_PENALTIES)} | {
    "max_new_tokens": "max_tokens"
}


def end_tokens(folder: Path, options: ModelOptions) -> list[int]:
    """List the tokens that end a reply, from the model's generation config and from the one that the flags choose.

    The model's own always count, since turning its sampling defaults off must not make replies endless.
    """
    configs = _model_settings(folder), _effective_settings(folder, options)
    ends = (settings.get("eos_token_id") for settings in configs)
    return [token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])]


def sampling_defaults(folder: Path, options: ModelOptions) -> dict[str, Any]:
    """Return the sampling defaults, by the names of a request's fields. Their values have not been checked."""
    if unknown := options.override_generation_config.keys() - {*_FIELDS, "eos_token_id"}:
        raise StartupError(f"--override-generation-config cannot set {min(unknown)}, only {', '.join(_FIELDS)}")
    settings = _effective_settings(folder, options)
    return {field: settings[name] for name, field in _FIELDS.items() if settings.get(name) is not None}


def _effective_settings(folder: Path, options: ModelOptions) -> dict[str, Any]:
    """Return the settings that `--generation-config` chooses, with `--override-generation-config` on top."""
    match options.generation_config:
        case "auto":
            settings = _model_settings(folder)
        case "vllm":
            settings = {}
        case path:
            settings = _read(Path(path, _NAME) if Path(path).is_dir() else Path(path))
    return settings | dict(options.override_generation_config)


def _model_settings(folder: Path) -> dict[str, Any]:
    return _read(folder / _NAME) if (folder / _NAME).exists() else {}


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read the generation config {path}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(settings, dict):
        raise StartupError(f"the generation config {path} is not a JSON object")
    return settings
