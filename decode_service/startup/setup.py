"""What a rank is told when it starts."""

from typing import NamedTuple

from tokenizers import Tokenizer

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import CapacityConfig, FeatureConfig, HardwareConfig, LoraConfig
from guiderail_shared.tokens.vocabulary import Vocabulary

_NO_LORA = LoraConfig()


class RankSetup(NamedTuple):
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    tokenizer: Tokenizer
    limits: CapacityConfig
    hardware: HardwareConfig
    features: FeatureConfig
    required: frozenset[str] = frozenset()  # Mechanisms that a flag named, which a failed check must not just turn off.
    lora: LoraConfig = _NO_LORA
    rank: int = 0
    rendezvous: str = ""  # A file that the ranks meet through.
