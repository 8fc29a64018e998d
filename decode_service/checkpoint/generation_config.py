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
    """The model's own always count, since turning its sampling defaults off must not make replies endless."""
    ends = (settings.get("eos_token_id") for settings in (_own(folder), _chosen(folder, options)))
    return [token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])]


def sampling_defaults(folder: Path, options: ModelOptions) -> dict[str, Any]:
    """The defaults, by the names of a request's fields. Their values have not been checked."""
    if unknown := options.override_generation_config.keys() - {*_FIELDS, "eos_token_id"}:
        raise StartupError(f"--override-generation-config cannot set {min(unknown)}, only {', '.join(_FIELDS)}")
    settings = _chosen(folder, options)
    return {field: settings[name] for name, field in _FIELDS.items() if settings.get(name) is not None}


def _chosen(folder: Path, options: ModelOptions) -> dict[str, Any]:
    match options.generation_config:
        case "auto":
            settings = _own(folder)
        case "vllm":
            settings = {}
        case path:
            settings = _read(Path(path, _NAME) if Path(path).is_dir() else Path(path))
    return settings | dict(options.override_generation_config)


def _own(folder: Path) -> dict[str, Any]:
    return _read(folder / _NAME) if (folder / _NAME).exists() else {}


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read the generation config {path}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(settings, dict):
        raise StartupError(f"the generation config {path} is not a JSON object")
    return settings
