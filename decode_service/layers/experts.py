"""A mixture of experts: a router picks a few MLPs for each row, and their outputs are averaged by its weights.

Each row is copied once for each of its experts, and the copies are sorted by expert. Two grouped products then serve
all experts at once. No shape depends on the routing, and nothing is read back to the host, so a graph can replay it.
With three rows and two experts each:

    chosen   2 0   0 3   2 3      For each row
    order    1 2   0 4   3 5      The copies, sorted by expert. A copy's row is its number // 2
    ends     2 2 4 6              Where each expert's copies end. Expert 1 has none

Every rank has a part of each expert's inner width, as it has of a dense MLP's.
"""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple, Self

import torch
from torch import Tensor

from decode_service.checkpoint.layouts import ALL
from decode_service.kernels.interface import Activation, Kernels
from decode_service.layers.linear import Linear, load_columns, load_rows, on_its_inputs
from decode_service.layers.loader import Loader
from decode_service.layers.mlp import USUAL_NAMES, Projections
from decode_service.quantization.weight import Weight, are_alike, join
from guiderail_shared.runtime.errors import StartupError

Router = Callable[[Tensor], tuple[Tensor, Tensor]]  # It gives the weights and the numbers of each row's experts.


class ExpertWeights(NamedTuple):
    """This rank's part of all experts. Each is `[expert, output, input]`."""

    gate_up: Weight
    down: Weight

    @classmethod
    def load(cls, loader: Loader, count: int, names: Projections = USUAL_NAMES) -> Self:
        """Load experts that are numbered modules, or else stacked as transformers holds them in memory."""
        if "gate_up_proj" in loader:
            return cls.stacked(loader, count, "gate_up_proj", "down_proj")
        if "gate_up_proj_packed" in loader:
            raise StartupError(f"{loader.prefix}* are quantized as one stack, which is not supported")
        hidden, (gate_up, down) = loader.sizes.hidden, names.shard(loader, loader.sizes.expert_inner)
        gates_and_ups = [load_columns(loader / expert, hidden, gate_up) for expert in range(count)]
        downs = [load_rows(loader / expert, hidden, down) for expert in range(count)]
        if not (are_alike([*chain(*gates_and_ups)]) and are_alike(downs)):
            raise StartupError(f"{loader.prefix}* differ in their quantization or its order, which is not supported")
        return cls(join([*map(join, gates_and_ups)], stacks=True), join(downs, stacks=True))

    @classmethod
    def stacked(cls, loader: Loader, count: int, gate_up_tensor: str, down_tensor: str) -> Self:
        """Load experts from two tensors, of which the first has each one's gate and then its up.

        Qwen3-VL stores them transposed, which shows in their shapes.
        """
        hidden, inner = loader.sizes.hidden, loader.sizes.expert_inner
        gate_up, down = Projections(gate_up_tensor, gate_up_tensor, down_tensor).shard(loader, inner)
        shapes = [loader.weights.stored(loader.prefix + name)[1][1:] for name in (gate_up_tensor, down_tensor)]
        is_transposed = shapes == [(hidden, 2 * inner), (inner, hidden)]

        def get(name: str, outputs: int, inputs: int, rows: slice, columns: slice) -> Tensor:
            if is_transposed:
                return loader.get(name, count, inputs, outputs, part=(ALL, columns, rows)).mT.contiguous()
            return loader.get(name, count, outputs, inputs, part=(ALL, rows, columns))

        gates_and_ups = loader.rounded(torch.cat([get(name, size, hidden, own, ALL) for name, size, own in gate_up], 1))
        return cls(gates_and_ups, loader.rounded(get(down.name, hidden, down.size, ALL, down.own)))


class SoftmaxRouter:
    """Picks the `top_k` of so many experts that the module `name` scores highest.

    An expert's weight is its softmax among those if the router `renormalizes`, and otherwise among all.
    """

    def __init__(
        self, loader: Loader, name: str, count: int, top_k: int, *, renormalizes: bool = True, has_bias: bool = False
    ) -> None:
        bias = loader.get(f"{name}.bias", count) if has_bias else None
        self._scores = Linear(loader.kernels, [loader.weight(name, count, loader.sizes.hidden)], bias)
        self._top_k, self._renormalizes = top_k, renormalizes

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._scores(x).float()
        best, chosen = logits.topk(self._top_k)
        return best.softmax(1) if self._renormalizes else logits.softmax(1).gather(1, chosen), chosen


class Experts:
    """Computes what this rank adds to the mixture."""

    def __init__(self, kernels: Kernels, router: Router, weights: ExpertWeights, activation: Activation) -> None:
        self._kernels, self._router, self._activation = kernels, router, activation
        self._gate_up, self._down = (on_its_inputs(kernels.grouped_matmul(one), one, kernels) for one in weights)
        self._experts = torch.arange(weights.down.shape[0], device=kernels.device)

    def __call__(self, x: Tensor, _adapters: Tensor | None, routed_by: Tensor | None = None) -> Tensor:
        """Mix the experts' outputs for each row. The router sees the same rows, unless it is given others."""
        shares, chosen = self._router(x if routed_by is None else routed_by)
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, self._experts, right=True, out_int32=True)
        outputs = self.apply(x.index_select(0, order // chosen.shape[1]), ends, experts)
        by_row = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape)
        return torch.bmm(shares.to(x.dtype)[:, None], by_row)[:, 0]

    def apply(self, copies: Tensor, ends: Tensor, _experts: Tensor) -> Tensor:
        """Pass each of the sorted copies through its expert."""
        return self._down(self._kernels.act_and_mul(self._gate_up(copies, ends), self._activation), ends)
