"""Finds a model's files, in a folder or on the Hugging Face Hub."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import snapshot_download

from decode_service.checkpoint import generation_config, peft, rope
from decode_service.checkpoint.model_config import read_config
from decode_service.checkpoint.quantization_config import Scheme, read_scheme
from decode_service.checkpoint.tokenizer import check_round_trip, load_tokenizer, use_chat_template
from decode_service.checkpoint.weights import Weights, weight_patterns
from decode_service.config import ModelOptions
from guiderail_shared.runtime.errors import StartupError
from guiderail_shared.tokens.vocabulary import Vocabulary

_METADATA_FILES = ["*.json", "*.jinja", "*.txt", "tokenizer.model"]
_NO_OPTIONS = ModelOptions()


@dataclass(frozen=True)
class Checkpoint:
    """A model's files on this machine, with its configuration as transformers reads it."""

    folder: Path
    config: Any
    options: ModelOptions = _NO_OPTIONS
    tokenizer_folder: Path | None = None  # If it is not the model's.
    scheme: Scheme | None = None  # If it is stored quantized.

    @classmethod
    def find(cls, name: str, options: ModelOptions = _NO_OPTIONS, check: Callable[[Self], None] | None = None) -> Self:
        """Fetch a model's files. The weights are downloaded only once the configuration has passed, `check` too."""
        folder, tokenizer_folder = _fetch("model", name, options.revision, _METADATA_FILES, options), None
        try:
            config = read_config(folder, options.hf_overrides)
            scheme = read_scheme(config, folder, options.quantization)
            rope.pin_longrope(config, rope.context_length(config, options.max_model_len))
            patterns = weight_patterns(folder)
        except Exception as error:  # Transformers raises many kinds.
            raise StartupError(f"cannot load model '{name}': {first_line(error)}") from None
        if options.tokenizer or options.tokenizer_revision:
            source = options.tokenizer or name
            revision = options.tokenizer_revision or (options.revision if source == name else None)
            tokenizer_folder = _fetch("tokenizer", source, revision, _METADATA_FILES, options)
        checkpoint = cls(folder, config, options, tokenizer_folder, scheme)
        if check:
            check(checkpoint)
        _fetch("model", name, options.revision, patterns, options)
        return checkpoint

    @property
    def context_length(self) -> int:
        return rope.context_length(self.config, self.options.max_model_len)

    @property
    def quantization(self) -> str | None:
        """The method by which the weights are stored quantized, or are rounded as they load."""
        return self.scheme.method if self.scheme else self.options.quantization

    def weights(self) -> Weights:
        return Weights(self.folder, self.scheme)

    def sampling_defaults(self) -> dict[str, Any]:
        """Return the model's sampling defaults, by the names of a request's fields."""
        return generation_config.sampling_defaults(self.folder, self.options)

    def tokenizer(self) -> tuple[Any, Vocabulary]:
        """Load the tokenizer, and a vocabulary that stops at every end token which any of the files names."""
        folder = self.tokenizer_folder or self.folder
        ends = generation_config.end_tokens(self.folder, self.options) or self.config.eos_token_id
        try:
            tokenizer = load_tokenizer(folder)
            whole = Vocabulary.from_tokenizer(tokenizer, ends if isinstance(ends, list) else [ends])
            check_round_trip(tokenizer, whole)
            size = self.config.vocab_size  # A token that the model has no embedding for must never be forced.
            named = {name: token for name, token in whole.named.items() if token < size}
            vocabulary = Vocabulary(whole.tokens[:size], (end for end in whole.stop_tokens if end < size), named)
        except Exception as error:
            raise StartupError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None
        if self.options.chat_template is not None:
            use_chat_template(tokenizer, self.options.chat_template)
        return tokenizer, vocabulary


def find_adapter(name: str, options: ModelOptions) -> Path:
    """Return the folder of a LoRA adapter, after downloading it if it is on the hub."""
    return _fetch("adapter", name, None, [*peft.FILES], options)


def _fetch(what: str, name: str, revision: str | None, patterns: list[str], options: ModelOptions) -> Path:
    """Return the folder that holds a repository's files, after downloading those that match. A folder is used as is."""
    if Path(name).is_dir():
        return Path(name)
    try:
        folder = snapshot_download(
            name, revision=revision, allow_patterns=patterns, cache_dir=options.download_dir, token=options.hf_token
        )
    except Exception as error:  # The hub raises many kinds.
        where = f"it is no folder, so it was looked for on the hub{f' at revision {revision}' if revision else ''}"
        raise StartupError(f"cannot load {what} '{name}' ({where}): {first_line(error)}") from None
    return Path(folder)


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, or its type's name if it has none."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
