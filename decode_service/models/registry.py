"""Picks the code that serves a checkpoint."""

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.kernels.interface import Kernels
from decode_service.layers.kv_pool import KVPool
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.models.interface import CausalLM
from decode_service.models.llama import LlamaModel
from decode_service.models.transformers_model import TransformersModel


def load_model(
    checkpoint: Checkpoint,
    vocabulary_size: int,
    kernels: Kernels,
    tp_group: TensorParallelGroup,
    *,
    shares_attention: bool = True,
) -> CausalLM:
    """Load this rank's shard of a model. Its pool is still to be allocated."""
    sizes = ModelDimensions.of(checkpoint.config)
    pool = KVPool(tp_group.shard(sizes).of(sizes), kernels, shares_attention=shares_attention)
    if checkpoint.is_llama_family:
        return LlamaModel(checkpoint, vocabulary_size, pool, tp_group)
    return TransformersModel(checkpoint, vocabulary_size, pool)
