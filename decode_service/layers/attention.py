"""Self-attention with grouped queries, over the KV pool."""

from collections.abc import Sequence

import torch
from torch import Tensor

from decode_service.layers.inputs import ModelInputs
from decode_service.layers.kv_pool import Heads
from decode_service.layers.linear import ColumnParallelLinear, RowParallelLinear, Sharded, fused
from decode_service.layers.loader import Loader
from decode_service.layers.norm import RMSNorm, normalize
from decode_service.layers.rotary import RotaryEmbedding, Rotate


class Attention:
    """This rank's heads of one layer. The caller applies the projection `out`, and may drop rows first.

    `scale` multiplies the scores, and `cap` squashes them. `head_norms` are those of queries, of keys and perhaps of
    values, before RoPE. `fused_as` names the module of a checkpoint that stores q, k and v together. With `has_sinks`,
    each head has a score of its own that draws weight from all tokens.
    """

    def __init__(
        self,
        loader: Loader,
        rope: RotaryEmbedding,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        scale: float | None = None,
        cap: float | None = None,
        head_norms: Sequence[RMSNorm] = (),
        fused_as: str | None = None,
        out_name: str = "o_proj",
        has_sinks: bool = False,
    ) -> None:
        sizes, shard = loader.sizes, loader.tp_group.shard(loader.sizes)
        self.heads = heads = Heads(len(shard.heads), len(shard.kv_heads), sizes.head)
        self.cache = loader.pool.add_layer(heads, sizes.window)
        self._kernels, self._rope, self._epsilon = loader.kernels, rope, sizes.epsilon
        self._scale, self._cap = sizes.head**-0.5 if scale is None else scale, cap or 0
        q, out = (Sharded.of(name, sizes.heads, shard.heads, sizes.head) for name in ("q_proj", out_name))
        k, v = (Sharded.of(f"{part}_proj", sizes.kv_heads, shard.kv_heads, sizes.head) for part in "kv")
        qkv = fused(fused_as, [q, k, v]) if fused_as else self.projections(q, k, v)
        self._qkv = ColumnParallelLinear(loader, sizes.hidden, qkv, has_bias=qkv_bias)
        self.out = RowParallelLinear(loader, sizes.hidden, out, has_bias=out_bias)
        counts = zip(head_norms, (heads.queries, heads.keys, heads.keys), strict=False)
        self._head_weights = (
            torch.cat([norm.weight.expand(count, -1) for norm, count in counts]) if head_norms else None
        )
        own = slice(shard.heads.start, shard.heads.stop)
        self._sinks = loader.vector("sinks", sizes.heads, own) if has_sinks else None

    def __call__(self, x: Tensor, rotate: Rotate, inputs: ModelInputs) -> Tensor:
        """Store each row's key and value at its slot, and return the outputs of its heads end to end."""
        return self.attend(self.project(x, inputs), rotate, inputs).flatten(1)

    def projections(self, q: Sharded, k: Sharded, v: Sharded) -> list[Sharded]:
        """List the layers that `project` computes."""
        return [q, k, v]

    def project(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        """Compute the queries, the keys and the values, as `[row, head, size]`."""
        return self._qkv(x, inputs.adapters).view(len(x), -1, self.heads.size)

    def attend(self, qkv: Tensor, rotate: Rotate, inputs: ModelInputs) -> Tensor:
        """Go from the heads that `project` gives to their outputs."""
        if self._head_weights is not None:
            normalize(qkv[:, : len(self._head_weights)], self._head_weights, self._epsilon)
        queries = self._kernels.rotate_and_store(
            qkv, *rotate(self._rope), inputs.slots, self.cache.keys, self.cache.values
        )
        return self.cache.attend(queries, inputs.attention_metadata, self._scale, self._cap, self._sinks)
