"""From a checkpoint to a model."""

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
    ranks: TensorParallelGroup,
    *,
    shares_attention: bool = True,
) -> CausalLM:
    """This rank's share of it. Its pool is still to be allocated."""
    sizes = ModelDimensions.of(checkpoint.config)
    pool = KVPool(ranks.share(sizes).of(sizes), kernels, shares_attention=shares_attention)
    if checkpoint.is_tuned:
        return LlamaModel(checkpoint, vocabulary_size, pool, ranks)
    return TransformersModel(checkpoint, vocabulary_size, pool)
