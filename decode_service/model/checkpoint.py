"""Finds a model's files, in a folder or on the Hugging Face Hub, and refuses a model that would be served wrongly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig

from decode_service.model.weights import Weights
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
            raise StartupError(f"cannot load model '{name}'{where}: {first_line(error)}") from None
        return cls(folder, config)

    @property
    def context_length(self) -> int:
        return int(self.config.max_position_embeddings)

    @property
    def is_tuned(self) -> bool:
        """Whether the tuned decoder computes this model."""
        config = self.config
        is_family = config.model_type in _FAMILIES
        return is_family and config.hidden_act == "silu" and config.rope_parameters.get("partial_rotary_factor", 1) == 1

    def weights(self) -> Weights:
        return Weights(self.folder)

    def tokenizer(self) -> tuple[Any, Vocabulary]:
        """The tokenizer, and a vocabulary that stops at every end token which any of the files names."""
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
            has_own = (self.folder / "generation_config.json").exists()
            ends = (GenerationConfig.from_pretrained(self.folder) if has_own else self.config).eos_token_id
            whole = Vocabulary.from_tokenizer(tokenizer, ends if isinstance(ends, list) else [ends])
            size = self.config.vocab_size  # A token that the model has no embedding for must never be forced.
            named = {name: token for name, token in whole.named.items() if token < size}
            return tokenizer, Vocabulary(whole.tokens[:size], (end for end in whole.stop_tokens if end < size), named)
        except Exception as error:
            raise StartupError(f"cannot load the tokenizer in {self.folder}: {first_line(error)}") from None


def _check(config: Any) -> None:
    """What the configuration shows. The model is also put to a test once it is loaded."""
    name = config.model_type
    model: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"quantized checkpoints are not supported, and this {name} is one")
    if model is None or config.is_encoder_decoder or config.get_text_config() is not config:
        raise ValueError(f"its architecture, {name}, is not a text-only decoder")
    if not model.is_backend_compatible():
        raise ValueError(f"its architecture, {name}, does not use transformers' attention interface")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"its architecture, {name}, has {min(others)} layers, which are not supported")
    for needed in ("max_position_embeddings", "num_attention_heads", "hidden_size", "num_hidden_layers"):
        if not getattr(config, needed, None):
            raise ValueError(f"its architecture, {name}, has no {needed}")
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in [ropes, *(one for one in ropes.values() if isinstance(one, dict))]:  # One, or one for each layer type.
        if rope.get("rope_type", "default") not in _STATIC_ROPE:
            raise ValueError(f"its kind of RoPE, {rope['rope_type']}, is not supported")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
