"""Tensor parallelism: each rank holds some of every layer's heads and of its inner width, and their results are summed.

Every rank must call the same collectives in the same order.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from decode_service.checkpoint.dimensions import ModelDimensions
from guiderail_shared.runtime.errors import StartupError


class Shard(NamedTuple):
    """The heads, and the part of the MLP's inner width, that one rank holds in every layer."""

    heads: range
    kv_heads: range
    inner: range

    def of(self, sizes: ModelDimensions) -> ModelDimensions:
        """Return the dimensions of this shard of a model."""
        return sizes._replace(heads=len(self.heads), kv_heads=len(self.kv_heads), inner=len(self.inner))


class TensorParallelGroup(NamedTuple):
    """One rank's view of the ranks that share a model."""

    rank: int = 0
    size: int = 1
    overlaps: bool = False  # Whether half of the rows are computed while the other half are summed.

    def shard(self, sizes: ModelDimensions) -> Shard:
        """Find this rank's shard.

        Shards may be uneven. With more ranks than KV heads, several hold a copy of one and split its queries.
        """
        group, (copies, rest) = sizes.heads // sizes.kv_heads, divmod(self.size, sizes.kv_heads)
        if not copies:
            kv_heads = self._part(sizes.kv_heads)
            return Shard(range(kv_heads.start * group, kv_heads.stop * group), kv_heads, self._part(sizes.inner))
        if rest or copies > group:
            raise StartupError(f"--tp {self.size} cannot share out {sizes.heads} heads in {sizes.kv_heads} groups")
        kv_head = self.rank // copies
        return Shard(self._part(sizes.heads), range(kv_head, kv_head + 1), self._part(sizes.inner))

    def start_all_reduce(self, x: Tensor) -> Callable[[], Tensor]:
        """Start summing a tensor in place over all ranks. Returns a function that waits for the sum."""
        work = distributed.all_reduce(x, async_op=self.overlaps) if self.size > 1 else None

        def finish() -> Tensor:
            if work:
                work.wait()
            return x

        return finish

    def all_min(self, value: int) -> int:
        """Return the least of the values that the ranks give."""
        tensor = torch.tensor(value, dtype=torch.int64)
        if self.size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
        return int(tensor)

    def _part(self, count: int) -> range:
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)
