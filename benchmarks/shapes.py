"""Models with random weights and a made-up vocabulary, which need no files and no network."""

from dataclasses import dataclass
from pathlib import Path
from random import Random
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.checkpoint.weights import Weights
from guiderail_shared import Vocabulary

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
    "tiny": (2, 64, 128, 4, 2, 2_000, True),  # To try the benchmark without a card.
}


def config_of(shape: str) -> Any:
    sizes: dict[str, Any] = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    return AutoConfig.for_model("llama", max_position_embeddings=4096, bos_token_id=None, eos_token_id=0, **sizes)


def vocabulary_of(size: int) -> Vocabulary:
    """Make up a vocabulary: end-of-text, every byte, and words, of which some run into JSON's punctuation."""
    random, tokens = Random(0), dict.fromkeys([b"", *(bytes([byte]) for byte in range(256))])
    while len(tokens) < size:
        word = "".join(random.choices(ascii_lowercase, k=random.randint(2, 9)))
        ending = random.choices(["", '"', '",', '"}'], [200, 1, 1, 1])[0]
        tokens[(random.choice(["", " "]) + word + ending).encode()] = None
    return Vocabulary(list(tokens), [0])


class _RandomWeights(Weights):
    def get(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")
        return tensor.fill_(1) if len(shape) == 1 else tensor.normal_(std=0.02)


@dataclass(frozen=True)
class RandomCheckpoint(Checkpoint):
    @classmethod
    def of(cls, shape: str) -> "RandomCheckpoint":
        return cls(Path(__file__).parent, config_of(shape))

    def weights(self) -> Weights:
        return _RandomWeights(self.folder)
