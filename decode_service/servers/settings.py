"""What an API process is told when it starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import CapacityConfig, FeatureConfig, HardwareConfig, LoraConfig, ModelOptions
from decode_service.frontend.prompts.chat_template import TemplateOptions
from guiderail_shared.grammar.source import SERVED, CompileOptions
from guiderail_shared.http.access import NO_KEYS, Access


@dataclass(frozen=True)
class ServiceConfig:
    """Everything that the command line sets for a decoder."""

    model: str
    names: Sequence[str]  # The model's names in the API. Replies carry the first.
    model_options: ModelOptions
    template: TemplateOptions
    limits: CapacityConfig
    hardware: HardwareConfig
    features: FeatureConfig
    required: frozenset[str]  # The features that a flag has named.
    data_dir: Path
    link: str
    max_num_queued: int
    api_server_count: int = 1
    lora: LoraConfig = field(default_factory=LoraConfig)
    address: str = ""  # Where it listens.
    link_key: str | None = field(default=None, repr=False)
    access: Access = NO_KEYS
    style: CompileOptions = SERVED  # How JSON is written where a request does not say.

    @property
    def snapshot_bytes(self) -> int:
        """How much of its memory each API process may fill with snapshots."""
        return self.limits.grammar_cache_bytes // 4 // self.api_server_count


class ServerSetup(NamedTuple):
    config: ServiceConfig
    checkpoint: Checkpoint
    sampling_defaults: Mapping[str, float]
    created: int  # When the service started.
    ledger: Path | None  # The file that the processes share, if there are several.
    number: int = 0  # Of this process.
