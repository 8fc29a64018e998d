"""Layers that mix tokens through a state of fixed size, in place of attention. The caller applies their `out`."""

import torch
from torch import Tensor
from torch.nn import functional

from decode_service.kernels.interface import DeltaRule
from decode_service.layers.inputs import ModelInputs
from decode_service.layers.linear import ColumnParallelLinear, RowParallelLinear, Sharded, fused
from decode_service.layers.loader import Loader
from decode_service.layers.norm import RMSNorm
from decode_service.layers.rotary import Rotate


class ShortConvolution:
    """Computes `C * conv(B * x)` for this rank's channels, where B, C and x are projections of a row."""

    def __init__(self, loader: Loader, *, has_bias: bool) -> None:
        hidden, kernels = loader.sizes.hidden, loader.kernels
        channels = Sharded.of("out_proj", hidden, loader.tp_group.part(hidden))
        self._in = ColumnParallelLinear(loader, hidden, fused("in_proj", [channels] * 3), has_bias=has_bias)
        self.out = RowParallelLinear(loader, hidden, channels, has_bias=has_bias)
        self._kernels, self._weight = kernels, _load_taps(loader / "conv", [channels]).to(kernels.device)
        self._bias = loader.vector("conv.bias", hidden, channels.own) if has_bias else None
        self._cache = loader.pool.states.add_layer(self._weight.shape[1], len(self._weight))

    def __call__(self, x: Tensor, _rotate: Rotate, inputs: ModelInputs) -> Tensor:
        assert inputs.scans
        b, c, x = self._in(x, inputs.adapters).chunk(3, 1)
        mixed = self._kernels.convolve(b * x, self._weight, self._cache.tails, self._cache.rings, inputs.scans)[
            : len(x)
        ]
        return (mixed if self._bias is None else mixed.add_(self._bias)).mul_(c)


class GatedDeltaNet:
    """This rank's heads of a gated delta net: a short convolution, the delta rule, and a gated norm.

    The rule's gates pass through the convolution unchanged, so that one ring holds all that a replay needs.
    """

    def __init__(self, loader: Loader, key_heads: int, heads: int) -> None:
        (key, value), hidden, kernels = loader.sizes.state, loader.sizes.hidden, loader.kernels
        own_keys, group = loader.tp_group.part(key_heads), heads // key_heads
        own = range(own_keys.start * group, own_keys.stop * group)
        q, (z, out) = (
            Sharded.of("", key_heads, own_keys, key),
            (Sharded.of(name, heads, own, value) for name in ("in_proj_z", "out_proj")),
        )
        qkv, (b, a) = fused("in_proj_qkv", [q, q, z]), (Sharded.of(f"in_proj_{gate}", heads, own) for gate in "ba")
        self._in, self._gate = (ColumnParallelLinear(loader, hidden, parts) for parts in ([*qkv, b, a], [z]))
        self._kernels, self._norm, self.out = (
            kernels,
            RMSNorm(loader / "norm", value),
            RowParallelLinear(loader, hidden, out),
        )
        unchanged = functional.pad(torch.ones(1, 2 * len(own)), (0, 0, loader.sizes.taps - 1, 0))
        self._weight = torch.cat([_load_taps(loader / "conv1d", qkv), unchanged], 1).to(kernels.device)
        rates, biases = (loader.vector(name, heads, a.own) for name in ("A_log", "dt_bias"))
        self._rule = DeltaRule(len(own_keys), rates.exp(), biases)
        self._cache = loader.pool.states.add_layer(self._weight.shape[1], len(self._weight), (len(own), key, value))

    def __call__(self, x: Tensor, _rotate: Rotate, inputs: ModelInputs) -> Tensor:
        assert inputs.scans
        cache, kernels = self._cache, self._kernels
        mixed = kernels.convolve(self._in(x, inputs.adapters), self._weight, cache.tails, cache.rings, inputs.scans)
        heads = self._norm(kernels.delta_rule(mixed, self._rule, cache.matrices, inputs.scans))
        return heads.flatten(1).mul_(functional.silu(self._gate(x, inputs.adapters), inplace=True))


def _load_taps(loader: Loader, parts: list[Sharded]) -> Tensor:
    """Load some channels of a depthwise convolution, as float32 `[tap, channel]`."""
    channels = [loader.get("weight", size, 1, loader.sizes.taps, part=(own,)) for _, size, own in parts]
    return torch.cat(channels)[:, 0].T.float().contiguous()
