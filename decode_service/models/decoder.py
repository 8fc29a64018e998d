"""The decoder that all families share: an embedding, layers of attention and an MLP on a residual stream, and a head.

A family is a subclass that says how its layers are put together. Running them, on one rank or several, is done here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from decode_service.batch import HostLogits
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.checkpoint.weights import check_all_used
from decode_service.layers.attention import Attention
from decode_service.layers.inputs import ModelInputs
from decode_service.layers.lm_head import LMHead
from decode_service.layers.loader import Loader
from decode_service.layers.mlp import ACTIVATIONS
from decode_service.layers.norm import RMSNorm
from decode_service.layers.parallel import AllReduce
from decode_service.layers.rotary import RotaryEmbedding
from guiderail_shared.jit import Ints

FeedForward = Callable[[Tensor, Tensor | None], Tensor]  # It takes rows and their LoRA slots.

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _unchanged(x: Tensor) -> Tensor:
    return x


class DecoderLayer(NamedTuple):
    """Attention and an MLP, each after a norm. The last two act on their outputs, once the ranks have summed those."""

    attention_norm: RMSNorm
    attention: Attention
    mlp_norm: RMSNorm
    mlp: FeedForward
    after_attention: Callable[[Tensor], Tensor] = _unchanged
    after_mlp: Callable[[Tensor], Tensor] = _unchanged


class Scales(NamedTuple):
    """The factors on the embedding and on the logits, and the logits' soft cap."""

    embedding: float = 1
    logits: float = 1
    cap: float | None = None


class DecoderModel(ABC):
    """One rank's shard of a model. It has logits for the first `vocabulary_size` tokens, and only on rank 0."""

    activation_key: ClassVar[str] = "hidden_act"  # In config.json.
    has_partial_rope: ClassVar[bool] = False

    def __init__(self, loader: Loader, vocabulary_size: int) -> None:
        self.loader, self.config, self.pool = loader, loader.config, loader.pool
        self.activation, self._scales = ACTIVATIONS[getattr(self.config, self.activation_key)], self.scales()
        is_first = not loader.tp_group.rank
        # The largest weights come first, so that the copies made in packing them do not add to the model's memory.
        self._embedding = self._load_embedding()
        if is_first:
            self._head = self._load_head(vocabulary_size)
        indexes = tqdm(range(loader.sizes.layers), "Loading weights", unit="layer", disable=not is_first or None)
        self._layers = [self.layer(loader / "model.layers" / index, index) for index in indexes]
        self._ropes = {layer.attention.rope for layer in self._layers}
        self._norm = self.norm(loader / "model.norm")
        if is_first:  # The other ranks leave the head and some biases to this one.
            check_all_used(loader.weights.unread)

    @classmethod
    def computes(cls, config: Any) -> bool:
        """Tell whether this class has all that a configuration of its family asks for."""
        has_rope = cls.has_partial_rope or ModelDimensions.of(config).rotary_share == 1
        return has_rope and getattr(config, cls.activation_key) in ACTIVATIONS

    @abstractmethod
    def layer(self, loader: Loader, index: int) -> DecoderLayer:
        """Load one layer."""

    def norm(self, loader: Loader, size: int | None = None) -> RMSNorm:
        """Load a norm of the family's kind."""
        return RMSNorm(loader, size)

    def scales(self) -> Scales:
        return Scales()

    @cached_property
    def rope(self) -> RotaryEmbedding:
        """The RoPE of a family that has only one."""
        return RotaryEmbedding.of(self.loader)

    def forward(self, inputs: ModelInputs, wanted: Tensor | None) -> Tensor:
        rotations, adapters = {rope: rope(inputs.positions) for rope in self._ropes}, inputs.adapters
        x = self._embedding.index_select(0, inputs.tokens).to(self.pool.kernels.activation_dtype)
        if self._scales.embedding != 1:
            x *= self._scales.embedding
        residual = torch.zeros_like(x)  # `x` is always what is yet to be added to it.
        for layer in self._layers:
            x = layer.attention_norm.add_and_normalize(x, residual)
            x = layer.attention(x, rotations[layer.attention.rope], inputs)
            if layer is self._layers[-1] and wanted is not None:  # Other rows had only to store their keys and values.
                x, residual = x.index_select(0, wanted), residual.index_select(0, wanted)
                adapters = None if adapters is None else adapters.index_select(0, wanted)
                if not len(x):
                    return residual
            x = self._feed_forward(layer, x, residual, adapters)
        return self._norm.add_and_normalize(x, residual)

    def all_reduces(self, rows: int, wanted: int) -> list[AllReduce]:
        hidden, dtype = self.pool.sizes.hidden, self.pool.kernels.activation_dtype

        def of_layer(count: int) -> list[AllReduce]:
            parts = (count - count // 2, count // 2) if self.loader.tp_group.overlaps else (count,)
            return 2 * [AllReduce(part * hidden, dtype) for part in parts if part]

        return of_layer(rows) * (len(self._layers) - 1) + of_layer(wanted)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def host_logits(self, hidden: Tensor, narrow: Mapping[int, Ints]) -> HostLogits:
        return self._head.rows(hidden, narrow)

    def _load_embedding(self) -> Tensor:
        loader, config = self.loader, self.config
        name = _HEAD if config.tie_word_embeddings and _EMBEDDING not in loader else _EMBEDDING
        return loader.get(name, config.vocab_size, loader.sizes.hidden).to(loader.kernels.device)

    def _load_head(self, size: int) -> LMHead:
        """Load the output layer. A tied model may store either of its pair, and one that stores both is not tied."""
        loader, config, scales = self.loader, self.config, self._scales
        is_tied = config.tie_word_embeddings and not (_EMBEDDING in loader and _HEAD in loader)
        weight = self._embedding if is_tied else loader.weight("lm_head", config.vocab_size, loader.sizes.hidden)
        return LMHead(weight, size, loader.kernels, is_tied=is_tied, scale=scales.logits, cap=scales.cap)

    def _feed_forward(self, layer: DecoderLayer, attended: Tensor, residual: Tensor, adapters: Tensor | None) -> Tensor:
        """Run a layer's output projection and its MLP. Returns what it has yet to add to `residual`."""
        start_sum = self.loader.tp_group.start_all_reduce

        def start_mlp(summed: Tensor, rows: Tensor, slots: Tensor | None) -> Callable[[], Tensor]:
            return start_sum(layer.mlp(layer.mlp_norm.add_and_normalize(layer.after_attention(summed), rows), slots))

        if not self.loader.tp_group.overlaps:
            summed = start_sum(layer.attention.out(attended, adapters))()
            return layer.after_mlp(start_mlp(summed, residual, adapters)())
        halves = attended.chunk(2)
        slots = [None] * len(halves) if adapters is None else adapters.chunk(2)
        sums = [start_sum(out) for out in map(layer.attention.out, halves, slots)]
        sums = [
            start_mlp(finish(), rows, own) for finish, rows, own in zip(sums, residual.chunk(2), slots, strict=True)
        ]
        return layer.after_mlp(torch.cat([finish() for finish in sums]))
