"""The sizes of two well-known models, which need no files and no network."""

from typing import Any

from transformers import AutoConfig

_FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES = {
    "1B": (16, 2048, 8192, 32, 8, 128_256, True),  # Llama 3.2 1B.
    "8B": (32, 4096, 14_336, 32, 8, 128_256, False),  # Llama 3.1 8B.
    "tiny": (3, 128, 192, 4, 2, 2_000, True),  # To try the benchmark without a card.
}


def config_of(shape: str) -> Any:
    sizes: dict[str, Any] = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    return AutoConfig.for_model("llama", max_position_embeddings=32_768, bos_token_id=None, eos_token_id=0, **sizes)
