"""From a checkpoint to a model."""

from decode_service.kernels.interface import Kernels
from decode_service.model.borrowed import Borrowed
from decode_service.model.checkpoint import Checkpoint
from decode_service.model.decoder import Decoder
from decode_service.model.interface import Model
from decode_service.model.pool import Pool
from decode_service.model.ranks import Ranks
from decode_service.model.sizes import Sizes


def load_model(
    checkpoint: Checkpoint, vocabulary_size: int, kernels: Kernels, ranks: Ranks, *, shares_attention: bool = True
) -> Model:
    """This rank's share of it. Its pool is still to be allocated."""
    sizes = Sizes.of(checkpoint.config)
    pool = Pool(ranks.share(sizes).of(sizes), kernels, shares_attention=shares_attention)
    if checkpoint.is_tuned:
        return Decoder(checkpoint, vocabulary_size, pool, ranks)
    return Borrowed(checkpoint, vocabulary_size, pool)
