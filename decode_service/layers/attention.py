"""Self-attention with grouped queries, over the KV pool."""

import torch
from torch import Tensor

from decode_service.layers.inputs import ModelInputs
from decode_service.layers.linear import ColumnParallelLinear, RowParallelLinear, Sharded, fused
from decode_service.layers.loader import Loader
from decode_service.layers.norm import RMSNorm, normalize
from decode_service.layers.rotary import RotaryEmbedding, Rotation


class Attention:
    """This rank's heads of the layer `index`. The caller applies the projection `out`, and may drop rows first.

    `scale` multiplies the scores, and `cap` squashes them. `head_norms` are those of queries and of keys, before RoPE.
    `fused_as` names the module of a checkpoint that stores q, k and v together.
    """

    def __init__(
        self,
        loader: Loader,
        index: int,
        rope: RotaryEmbedding,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        scale: float | None = None,
        cap: float | None = None,
        head_norms: tuple[RMSNorm, RMSNorm] | None = None,
        fused_as: str | None = None,
    ) -> None:
        sizes, shard = loader.sizes, loader.tp_group.shard(loader.sizes)
        self.rope, self._pool, self._index = rope, loader.pool, index
        self._scale, self._cap = sizes.head**-0.5 if scale is None else scale, cap or 0
        q, o = (Sharded.of(f"{part}_proj", sizes.heads, shard.heads, sizes.head) for part in "qo")
        k, v = (Sharded.of(f"{part}_proj", sizes.kv_heads, shard.kv_heads, sizes.head) for part in "kv")
        qkv = fused(fused_as, [q, k, v]) if fused_as else [q, k, v]
        self._qkv = ColumnParallelLinear(loader, sizes.hidden, qkv, has_bias=qkv_bias)
        self.out = RowParallelLinear(loader, sizes.hidden, o, has_bias=out_bias)
        self._head_weights = None
        if head_norms:
            q_norm, k_norm = head_norms
            self._head_weights = torch.stack([q_norm.weight] * len(shard.heads) + [k_norm.weight] * len(shard.kv_heads))

    def __call__(self, x: Tensor, rotation: Rotation, inputs: ModelInputs) -> Tensor:
        """Store each row's key and value at its slot, and return the outputs of its heads end to end."""
        pool, index = self._pool, self._index
        qkv = self._qkv(x, inputs.adapters).view(x.shape[0], -1, pool.sizes.head)
        if self._head_weights is not None:
            normalize(qkv[:, : len(self._head_weights)], self._head_weights, pool.sizes.epsilon)
        queries = pool.kernels.rotate_and_store(qkv, *rotation, inputs.slots, pool.keys[index], pool.values[index])
        return pool.attend(index, queries, inputs.attention_metadata, self._scale, self._cap).flatten(1)
