"""What a rank is told when it starts."""

from typing import NamedTuple

from tokenizers import Tokenizer

from decode_service.engine.messages import Hardware, Limits, Mechanisms
from decode_service.model.checkpoint import Checkpoint
from shared.vocabulary import Vocabulary


class Setup(NamedTuple):
    checkpoint: Checkpoint
    vocabulary: Vocabulary
    tokenizer: Tokenizer
    limits: Limits
    hardware: Hardware
    mechanisms: Mechanisms
    required: frozenset[str] = frozenset()  # Mechanisms that a flag named, which a failed check must not just turn off.
    rank: int = 0
    rendezvous: str = ""  # A file that the ranks meet through.
