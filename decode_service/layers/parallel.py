"""Tensor parallelism: each rank holds some of every layer's heads and of its inner width, and their results are summed.

Every rank must call the same collectives in the same order. So one that fails halfway through a pass still takes part
in that pass's remaining sums, with nothing to add, and then all ranks raise together.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from decode_service.checkpoint.dimensions import ModelDimensions
from guiderail_shared.runtime.errors import StartupError

_BROKEN, _NO_MEMORY, _FINE = range(3)  # How a rank has fared, from the worst up.


class Shard(NamedTuple):
    """The heads that one rank holds in every layer."""

    heads: range
    kv_heads: range


class AllReduce(NamedTuple):
    """A sum over the ranks that a pass is going to make."""

    numbers: int
    dtype: torch.dtype


class RankOutOfMemoryError(torch.OutOfMemoryError, MemoryError):
    """Some rank had no memory for a pass. Every rank raises this, and they can go on with another."""


@dataclass
class TensorParallelGroup:
    """One rank's view of the ranks that share a model."""

    rank: int = 0
    size: int = 1
    overlaps: bool = False  # Whether half of the rows are computed while the other half are summed.
    _started: int = field(default=0, init=False)  # Sums, since `together` was entered.
    _spare: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.uint8), init=False)

    def shard(self, sizes: ModelDimensions) -> Shard:
        """Find this rank's shard.

        Shards may be uneven. With more ranks than KV heads, several hold a copy of one and split its queries.
        """
        group, (copies, rest) = sizes.heads // sizes.kv_heads, divmod(self.size, sizes.kv_heads)
        if not copies:
            kv_heads = self.part(sizes.kv_heads)
            return Shard(range(kv_heads.start * group, kv_heads.stop * group), kv_heads)
        if rest or copies > group:
            raise StartupError(f"--tp {self.size} cannot share out {sizes.heads} heads in {sizes.kv_heads} groups")
        kv_head = self.rank // copies
        return Shard(self.part(sizes.heads), range(kv_head, kv_head + 1))

    def own_sizes(self, sizes: ModelDimensions) -> ModelDimensions:
        """Return the dimensions of this rank's part of a model."""
        heads, kv_heads = map(len, self.shard(sizes))
        inner, expert_inner = len(self.part(sizes.inner)), len(self.part(sizes.expert_inner))
        return sizes._replace(heads=heads, kv_heads=kv_heads, inner=inner, expert_inner=expert_inner)

    def start_all_reduce(self, x: Tensor) -> Callable[[], Tensor]:
        """Start summing a tensor in place over all ranks. Returns a function that waits for the sum."""
        work = distributed.all_reduce(x, async_op=self.overlaps) if self.size > 1 else None
        self._started += 1

        def finish() -> Tensor:
            if work:
                work.wait()
            return x

        return finish

    def reserve(self, sums: Sequence[AllReduce], device: torch.device) -> None:
        """Set aside bytes for the largest of these sums, so that a rank with no memory left can still take part."""
        if self.size > 1:
            size = max(numbers * dtype.itemsize for numbers, dtype in sums)
            self._spare = torch.empty(size, dtype=torch.uint8, device=device)

    @contextmanager
    def together(self, sums: Sequence[AllReduce] = ()) -> Iterator[None]:
        """Run a block that makes these sums in this order. If it raises on any rank, it raises on all.

        Unless some rank had another error, lack of memory becomes a `RankOutOfMemoryError`.
        """
        if self.size == 1:
            yield
            return
        self._started, outcome, own = 0, _FINE, None
        try:
            yield
        except Exception as error:  # Drivers and compilers raise many kinds.
            outcome, own = _NO_MEMORY if isinstance(error, torch.OutOfMemoryError | MemoryError) else _BROKEN, error
            for numbers, dtype in sums[self._started :]:
                distributed.all_reduce(self._spare.resize_(numbers * dtype.itemsize).view(dtype).zero_())
        finally:
            worst, rank = divmod(self.all_min(outcome * self.size + self.rank), self.size)
        try:
            if worst == _NO_MEMORY:
                raise RankOutOfMemoryError(f"rank {rank} ran out of memory") from own
            if worst == _BROKEN:
                raise own if own and outcome == _BROKEN else RuntimeError(f"rank {rank} has failed")
        finally:
            del own  # Through its traceback it holds the pass's tensors, and this frame.

    def all_min(self, value: int) -> int:
        """Return the least of the values that the ranks give."""
        tensor = torch.tensor(value, dtype=torch.int64)
        if self.size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MIN)
        return int(tensor)

    def part(self, count: int) -> range:
        """Find this rank's share of so many units."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)
