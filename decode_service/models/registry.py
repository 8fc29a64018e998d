"""Picks the code that serves a checkpoint."""

from typing import Any

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.kernels.interface import Kernels
from decode_service.layers.kv_pool import KVPool
from decode_service.layers.loader import Loader
from decode_service.layers.lora import LoraSlots
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.models.decoder import DecoderModel
from decode_service.models.gemma import Gemma2Model, Gemma3Model
from decode_service.models.gemma4 import Gemma4Model
from decode_service.models.gpt_oss import GptOssModel
from decode_service.models.granite import Granite4Model, GraniteModel, GraniteMoeModel
from decode_service.models.interface import CausalLM
from decode_service.models.lfm import Lfm2Model, Lfm2MoeModel, Lfm3Model
from decode_service.models.llama import LlamaModel
from decode_service.models.ministral import Ministral3Model
from decode_service.models.mixtral import MixtralModel
from decode_service.models.phi3 import Phi3Model
from decode_service.models.qwen import Qwen2Model, Qwen3Model, Qwen3MoeModel
from decode_service.models.qwen3_5 import Qwen35Model, Qwen35MoeModel
from decode_service.models.smollm3 import SmolLM3Model
from decode_service.models.transformers_model import TransformersModel
from decode_service.quantization.rounding import ROUNDINGS

# By the `model_type` in config.json, or that of its text model.
FAMILIES: dict[str, type[DecoderModel]] = {
    "gemma2": Gemma2Model,
    "gemma3_text": Gemma3Model,
    "gemma4_text": Gemma4Model,
    "gemma4_unified_text": Gemma4Model,
    "gpt_oss": GptOssModel,
    "granite": GraniteModel,
    "granitemoe": GraniteMoeModel,
    "granitemoehybrid": Granite4Model,
    "lfm2": Lfm2Model,
    "lfm2_moe": Lfm2MoeModel,
    "lfm3": Lfm3Model,
    "llama": LlamaModel,
    "ministral3": Ministral3Model,
    "mistral": LlamaModel,
    "mixtral": MixtralModel,
    "phi3": Phi3Model,
    "qwen2": Qwen2Model,
    "qwen3": Qwen3Model,
    "qwen3_5_moe_text": Qwen35MoeModel,
    "qwen3_5_text": Qwen35Model,
    "qwen3_moe": Qwen3MoeModel,
    "qwen3_vl_moe_text": Qwen3MoeModel,
    "qwen3_vl_text": Qwen3Model,
    "smollm3": SmolLM3Model,
}


def family_of(config: Any) -> type[DecoderModel] | None:
    """Return the class that computes a model, or None if it has to run on transformers' own layers."""
    family = FAMILIES.get(config.model_type)
    return family if family and family.computes(config) else None


def load_model(
    checkpoint: Checkpoint,
    vocabulary_size: int,
    kernels: Kernels,
    tp_group: TensorParallelGroup,
    *,
    shares_attention: bool = True,
    lora: LoraSlots | None = None,
) -> CausalLM:
    """Load this rank's shard of a model. Its pool is still to be allocated."""
    config, sizes = checkpoint.config, ModelDimensions.of(checkpoint.config)
    pool = KVPool(kernels, shares_attention=shares_attention)
    if family := family_of(config):
        rounding = None if checkpoint.scheme else ROUNDINGS.get(checkpoint.quantization or "")
        return family(Loader(config, sizes, checkpoint.weights(), pool, tp_group, rounding, lora), vocabulary_size)
    return TransformersModel(checkpoint, vocabulary_size, pool)
