"""Ministral 3."""

from torch import Tensor

from decode_service.layers.attention import Attention
from decode_service.layers.inputs import ModelInputs
from decode_service.layers.loader import Loader
from decode_service.layers.rotary import RotaryEmbedding
from decode_service.models.llama import LlamaModel


class _SharpeningAttention(Attention):
    """Attention whose queries grow with the logarithm of their position, in steps of the length that was trained on."""

    def __init__(self, loader: Loader, rope: RotaryEmbedding) -> None:
        super().__init__(loader, rope)
        settings = loader.config.rope_parameters
        self._growth, self._step = settings["llama_4_scaling_beta"], settings["original_max_position_embeddings"]

    def project(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        qkv = super().project(x, inputs)
        qkv[:, : self.heads.queries] *= 1 + self._growth * (inputs.positions // self._step).log1p()[:, None, None]
        return qkv


class Ministral3Model(LlamaModel):
    """A Mistral that attends more sharply in long texts."""

    def attention(self, loader: Loader, index: int) -> Attention:
        is_sharpened = self.config.rope_parameters.get("llama_4_scaling_beta")
        return (_SharpeningAttention if is_sharpened else Attention)(loader, self.rope)
