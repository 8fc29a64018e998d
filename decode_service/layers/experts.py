"""A mixture of experts: a router picks a few MLPs for each row, and their outputs are averaged by its weights.

Each row is copied once for each of its experts, and the copies are sorted by expert. Two grouped products then serve
all experts at once. No shape depends on the routing, and nothing is read back to the host, so a graph can replay it.
With three rows and two experts each:

    chosen   2 0   0 3   2 3      For each row
    order    1 2   0 4   3 5      The copies, sorted by expert. A copy's row is its number // 2
    ends     2 2 4 6              Where each expert's copies end. Expert 1 has none

Every rank has a part of each expert's inner width, as it has of a dense MLP's.
"""

from itertools import chain
from typing import NamedTuple, Self

import torch
from torch import Tensor

from decode_service.checkpoint.layouts import ALL
from decode_service.kernels.interface import Activation
from decode_service.layers.linear import Linear, load_columns, load_rows, on_its_inputs
from decode_service.layers.loader import Loader
from decode_service.layers.mlp import USUAL_NAMES, Projections
from decode_service.quantization.weight import Weight, are_alike, join
from guiderail_shared.runtime.errors import StartupError


class ExpertWeights(NamedTuple):
    """This rank's part of all experts. Each is `[expert, output, input]`."""

    gate_up: Weight
    down: Weight

    @classmethod
    def load(cls, loader: Loader, count: int, names: Projections = USUAL_NAMES) -> Self:
        """Load experts that are numbered modules, or else stacked as transformers holds them in memory."""
        if "gate_up_proj" in loader:
            return cls.stacked(loader, count, "gate_up_proj", "down_proj")
        hidden, (gate_up, down) = loader.sizes.hidden, names.shard(loader, loader.sizes.expert_inner)
        gates_and_ups = [load_columns(loader / expert, hidden, gate_up) for expert in range(count)]
        downs = [load_rows(loader / expert, hidden, down) for expert in range(count)]
        if not (are_alike([*chain(*gates_and_ups)]) and are_alike(downs)):
            raise StartupError(f"{loader.prefix}* differ in their quantization or its order, which is not supported")
        return cls(join([*map(join, gates_and_ups)], stacks=True), join(downs, stacks=True))

    @classmethod
    def stacked(cls, loader: Loader, count: int, gate_up_tensor: str, down_tensor: str) -> Self:
        """Load experts from two tensors, of which the first has each one's gate and then its up."""
        hidden, names = loader.sizes.hidden, Projections(gate_up_tensor, gate_up_tensor, down_tensor)
        gate_up, down = names.shard(loader, loader.sizes.expert_inner)
        halves = [loader.get(name, count, size, hidden, part=(ALL, own)) for name, size, own in gate_up]
        downs = loader.get(down.name, count, hidden, down.size, part=(ALL, ALL, down.own))
        return cls(loader.rounded(torch.cat(halves, 1)), loader.rounded(downs))


class Experts:
    """Computes what this rank adds to the mixture, for the `top_k` experts that the module `router` scores highest.

    An expert's weight is its softmax among those if the layer `renormalizes`, and otherwise among all.
    """

    def __init__(
        self,
        loader: Loader,
        router: str,
        weights: ExpertWeights,
        top_k: int,
        activation: Activation,
        *,
        renormalizes: bool = True,
    ) -> None:
        kernels, count = loader.kernels, weights.down.shape[0]
        self._kernels, self._top_k, self._activation, self._renormalizes = kernels, top_k, activation, renormalizes
        self._router = Linear(kernels, [loader.weight(router, count, loader.sizes.hidden)])
        self._gate_up, self._down = (on_its_inputs(kernels.grouped_matmul(one), one, kernels) for one in weights)
        self._experts = torch.arange(count, device=kernels.device)

    def __call__(self, x: Tensor, _adapters: Tensor | None) -> Tensor:
        shares, chosen = self._route(x)
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, self._experts, right=True, out_int32=True)
        gate_up = self._gate_up(x.index_select(0, order // self._top_k), ends)
        outputs = self._down(self._kernels.act_and_mul(gate_up, self._activation), ends)
        by_row = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape)
        return torch.bmm(shares.to(x.dtype)[:, None], by_row)[:, 0]

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights and the numbers of each row's experts."""
        logits = self._router(x).float()
        best, chosen = logits.topk(self._top_k)
        return best.softmax(1) if self._renormalizes else logits.softmax(1).gather(1, chosen), chosen
