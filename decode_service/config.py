"""What the flags say about the model, its hardware and its engine. A field has the name of its flag."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_GRAMMAR_CACHE_BYTES = 512 << 20  # Half is for states, masks and transitions, a quarter for each copy of snapshots.


@dataclass(frozen=True)
class ModelOptions:
    """Where a model's files are, and which of their settings are replaced."""

    revision: str | None = None
    tokenizer: str | None = None  # A folder or a name on the hub, in place of the model's own.
    tokenizer_revision: str | None = None
    chat_template: str | None = None  # Its text.
    generation_config: str = "auto"  # The model's own; or "vllm" for none; or a folder or a file.
    override_generation_config: Mapping[str, Any] = field(default_factory=dict)
    hf_overrides: Mapping[str, Any] = field(default_factory=dict)  # Settings that replace those of config.json.
    max_model_len: int | None = None
    quantization: str | None = None  # What 16-bit weights are rounded to, or the method of a quantized checkpoint.
    download_dir: Path | None = None
    hf_token: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class CapacityConfig:
    """The capacity that an operator asks for. None leaves a figure to the model and the device."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.9  # It sizes the KV pool, unless `kv_cache_memory_bytes` does.
    grammar_cache_bytes: int = _GRAMMAR_CACHE_BYTES


@dataclass(frozen=True)
class Capacity:
    """The capacity that start-up has settled on. `slots` is the size of the KV pool, in tokens."""

    max_model_len: int
    slots: int
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    grammar_cache_bytes: int = _GRAMMAR_CACHE_BYTES
    saved_states: int = 0  # How many the prefix cache keeps. It is 0 unless the model is recurrent.

    @property
    def states(self) -> int:
        """How many recurrent states there are in all: one for each running sequence, and the saved ones."""
        return self.page_table_shape[0] + self.saved_states

    @property
    def page_table_shape(self) -> tuple[int, int]:
        """A row for each running sequence. Rows are padded, or they would all start in the same cache set."""
        return min(self.max_num_seqs, self.max_num_batched_tokens), self.max_model_len + 16


@dataclass(frozen=True)
class LoraConfig:
    """The room for LoRA adapters, and where they come from. With `max_loras` at 0, none is served."""

    max_loras: int = 0  # On the device, and so in one step.
    max_lora_rank: int = 16
    lora_modules: Mapping[str, str] = field(default_factory=dict)  # Their folders or names on the hub, by name.
    allowed_lora_dir: Path | None = None
    store: Path = Path("adapter-copies")  # The folder through which checked adapters reach the engine.

    def path_of(self, adapter: int | str) -> Path:
        """Return the file of the adapter with this number, or a pattern for such files."""
        return self.store / f"copy-{adapter}.safetensors"


@dataclass(frozen=True)
class HardwareConfig:
    """What computes the model, in what precision, and on how many devices."""

    kernels: str = "auto"  # Or numba, triton or torch.
    dtype: str = "auto"  # Or the name of a float type in torch.
    tensor_parallel_size: int = 1
    cpu_matmul: str = "auto"  # Or dot, widening, onednn or torch.
    kv_cache_dtype: str = "auto"  # Or fp8.


@dataclass(frozen=True)
class FeatureConfig:
    """The engine's optimizations. Each can be switched off, to measure what it contributes."""

    prefix_caching: bool = True
    shared_attention: bool = True
    jump_forward: bool = True
    drafts: bool = True
    cuda_graphs: bool = True
    overlap: bool = True
    overlapped_all_reduce: bool = False
