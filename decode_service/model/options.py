"""What the flags say about a model's files, under vLLM's names."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ModelOptions:
    revision: str | None = None
    tokenizer: str | None = None  # A folder or a name on the hub, in place of the model's own.
    tokenizer_revision: str | None = None
    chat_template: str | None = None  # Its text.
    generation_config: str = "auto"  # The model's own; or "vllm" for none; or a folder or a file.
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)  # Settings that replace those of config.json.
    max_model_len: int | None = None
    download_dir: Path | None = None
    hf_token: str | None = field(default=None, repr=False)
