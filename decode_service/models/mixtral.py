"""Mixtral."""

from decode_service.layers.experts import Experts, ExpertWeights
from decode_service.layers.loader import Loader
from decode_service.layers.mlp import Projections
from decode_service.models.decoder import FeedForward
from decode_service.models.llama import LlamaModel

_NAMES = Projections(gate="w1", up="w3", down="w2")


class MixtralModel(LlamaModel):
    """A Mistral with experts in every layer."""

    def mlp(self, layer: Loader, index: int) -> FeedForward:
        block = layer / ("mlp" if "mlp.gate.weight" in layer else "block_sparse_moe")  # Transformers can write either.
        weights = ExpertWeights.load(block / "experts", self.config.num_local_experts, _NAMES)
        return Experts(block, "gate", weights, self.config.num_experts_per_tok, self.activation)
