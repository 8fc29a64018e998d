"""Mixtral."""

from decode_service.layers.experts import Experts, ExpertWeights, SoftmaxRouter
from decode_service.layers.loader import Loader
from decode_service.layers.mlp import NUMBERED_NAMES
from decode_service.models.decoder import FeedForward
from decode_service.models.llama import LlamaModel


class MixtralModel(LlamaModel):
    """A Mistral with experts in every layer."""

    def mlp(self, layer: Loader, index: int) -> FeedForward:
        block = layer / ("mlp" if "mlp.gate.weight" in layer else "block_sparse_moe")  # Transformers can write either.
        count, top_k = self.config.num_local_experts, self.config.num_experts_per_tok
        weights = ExpertWeights.load(block / "experts", count, NUMBERED_NAMES)
        return Experts(layer.kernels, SoftmaxRouter(block, "gate", count, top_k), weights, self.activation)
