"""Finds a model's files, in a folder or on the Hugging Face Hub, and refuses a model that would be served wrongly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from shared.serving import StartupError
from shared.vocabulary import Vocabulary

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_STATIC_ROPE = ("default", "linear", "llama3", "yarn")  # The other kinds make one request depend on its batch.
_DESCRIPTION = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: Any

    @classmethod
    def find(cls, name: str) -> Self:
        """The weights are downloaded only once the configuration has passed."""
        is_local = Path(name).is_dir()
        try:
            folder = Path(name if is_local else snapshot_download(name, allow_patterns=_DESCRIPTION))
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            _check(config)
            if not is_local:
                snapshot_download(name, allow_patterns=["model*.safetensors"])
        except Exception as error:  # The hub and transformers raise many kinds.
            where = "" if is_local else " (it is no folder, so it was looked for on the hub)"
            raise StartupError(f"cannot load model '{name}'{where}: {_first_line(error)}") from None
        return cls(folder, config)

    @property
    def context_length(self) -> int:
        """Within a sliding window, attention is the full attention that the kernels compute."""
        window = getattr(self.config, "sliding_window", None)
        return int(min(self.config.max_position_embeddings, window or self.config.max_position_embeddings))

    def tokenizer(self) -> tuple[Any, Vocabulary]:
        """The tokenizer, and a vocabulary that stops at every end token which any of the files names."""
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
            has_own = (self.folder / "generation_config.json").exists()
            ends = (GenerationConfig.from_pretrained(self.folder) if has_own else self.config).eos_token_id
            return tokenizer, Vocabulary.from_tokenizer(tokenizer, ends if isinstance(ends, list) else [ends])
        except Exception as error:
            raise StartupError(f"cannot load the tokenizer in {self.folder}: {_first_line(error)}") from None


def _check(config: Any) -> None:
    if config.model_type not in _FAMILIES:
        raise ValueError(f"its architecture, {config.model_type}, is not one of {', '.join(_FAMILIES)}")
    if getattr(config, "quantization_config", None):
        raise ValueError("quantized checkpoints are not supported")
    if config.hidden_act != "silu":
        raise ValueError(f"its activation, {config.hidden_act}, is not supported")
    rope = config.rope_parameters
    if rope["rope_type"] not in _STATIC_ROPE or rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError(f"its kind of RoPE, {rope['rope_type']}, is not supported")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
