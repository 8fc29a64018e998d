"""The decoder that all families share: an embedding, layers of attention and an MLP on a residual stream, and a head.

A family is a subclass that says how its layers are put together. Running them, on one rank or several, is done here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor
from tqdm import tqdm

from decode_service.batch import HostLogits
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.checkpoint.weights import check_all_used
from decode_service.layers.inputs import ModelInputs
from decode_service.layers.linear import RowParallelLinear
from decode_service.layers.lm_head import LMHead
from decode_service.layers.loader import Loader
from decode_service.layers.mlp import ACTIVATIONS
from decode_service.layers.norm import RMSNorm
from decode_service.layers.parallel import AllReduce
from decode_service.layers.rotary import RotaryEmbedding, Rotate
from guiderail_shared.jit import Ints

FeedForward = Callable[[Tensor, Tensor | None], Tensor]  # It takes rows and their LoRA slots.
# It takes what is yet to be added to the residual, that itself, the layer's own inputs and the LoRA slots. It may
# change the residual, and returns what is then to be added.
Finish = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _unchanged(x: Tensor) -> Tensor:
    return x


class Mixer(Protocol):
    """The part of a layer in which tokens meet: attention, or a recurrence. The caller applies `out` to its result."""

    out: RowParallelLinear

    def __call__(self, x: Tensor, rotate: Rotate, inputs: ModelInputs, /) -> Tensor: ...


class DecoderLayer(NamedTuple):
    """Attention and an MLP, each after a norm. The next two act on their outputs, once the ranks have summed those."""

    attention_norm: RMSNorm
    attention: Mixer
    mlp_norm: RMSNorm
    mlp: FeedForward
    after_attention: Callable[[Tensor], Tensor] = _unchanged
    after_mlp: Callable[[Tensor], Tensor] = _unchanged
    mlp_outputs: int = 1  # How many outputs the MLP gives side by side, for `after_mlp` to join.
    finish: Finish | None = None


class Scales(NamedTuple):
    """The factors on the embedding and on the logits, and the logits' soft cap."""

    embedding: float = 1
    logits: float = 1
    cap: float | None = None


class DecoderModel(ABC):
    """One rank's shard of a model. It has logits for the first `vocabulary_size` tokens, and only on rank 0."""

    activation_key: ClassVar[str] = "hidden_act"  # In config.json.
    final_norm: ClassVar[str] = "model.norm"
    has_partial_rope: ClassVar[bool] = False

    def __init__(self, loader: Loader, vocabulary_size: int) -> None:
        self.loader, self.config, self.pool = loader, loader.config, loader.pool
        self.activation, self._scales = ACTIVATIONS[getattr(self.config, self.activation_key, "silu")], self.scales()
        self._ropes: dict[str, RotaryEmbedding] = {}
        is_first = not loader.tp_group.rank
        # The largest weights come first, so that the copies made in packing them do not add to the model's memory.
        self._embedding = self._load_embedding()
        if is_first:
            self._head = self._load_head(vocabulary_size)
        indexes = tqdm(range(loader.sizes.layers), "Loading weights", unit="layer", disable=not is_first or None)
        self._layers = [self.layer(loader.layer(index), index) for index in indexes]
        self._norm = self.norm(loader / self.final_norm)
        if is_first:  # The other ranks leave the head and some biases to this one.
            check_all_used(loader.weights.unread)

    @classmethod
    def computes(cls, config: Any) -> bool:
        """Tell whether this class has all that a configuration of its family asks for."""
        has_rope = cls.has_partial_rope or ModelDimensions.of(config).rotary_share == 1
        return has_rope and getattr(config, cls.activation_key, "silu") in ACTIVATIONS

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

    def rope_of(self, layer: Loader, index: int) -> RotaryEmbedding:
        """Return a layer's RoPE, in a family that has one for each type of layer."""
        if (kind := self.config.layer_types[index]) not in self._ropes:
            self._ropes[kind] = RotaryEmbedding.of(layer, kind)
        return self._ropes[kind]

    def layer_inputs(self, embedded: Tensor, inputs: ModelInputs) -> Tensor:
        """Compute what each layer's `finish` is given, as `[row, layer, size]`."""
        return embedded.new_empty(len(embedded), len(self._layers), 0)

    def forward(self, inputs: ModelInputs, wanted: Tensor | None) -> Tensor:
        rotate, adapters = cache(lambda rope: rope(inputs.positions)), inputs.adapters
        x = self._embedding.index_select(0, inputs.tokens).to(self.pool.kernels.activation_dtype)
        if self._scales.embedding != 1:
            x *= self._scales.embedding
        residual, by_layer = torch.zeros_like(x), self.layer_inputs(x, inputs)  # `x` is what is yet to be added.
        for index, layer in enumerate(self._layers):
            x = layer.attention(layer.attention_norm.add_and_normalize(x, residual), rotate, inputs)
            if layer is self._layers[-1] and wanted is not None:  # Other rows had only to store their keys and values.
                x, residual, by_layer = (one.index_select(0, wanted) for one in (x, residual, by_layer))
                adapters = None if adapters is None else adapters.index_select(0, wanted)
                if not len(x):
                    return residual
            x = self._feed_forward(layer, x, residual, adapters)
            if layer.finish:
                x = layer.finish(x, residual, by_layer[:, index], adapters)
        return self._norm.add_and_normalize(x, residual)

    def all_reduces(self, rows: int, wanted: int) -> list[AllReduce]:
        hidden, dtype = self.loader.sizes.hidden, self.pool.kernels.activation_dtype

        def of_layer(layer: DecoderLayer) -> list[AllReduce]:
            count = wanted if layer is self._layers[-1] else rows
            parts = (count - count // 2, count // 2) if self.loader.tp_group.overlaps else (count,)
            return [
                AllReduce(part * hidden * width, dtype) for width in (1, layer.mlp_outputs) for part in parts if part
            ]

        return [one for layer in self._layers for one in of_layer(layer)]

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
