"""RMS normalization."""

import torch
from torch import Tensor

from decode_service.layers.loader import Loader


class RMSNorm:
    """Scales each row to a root mean square of 1, and multiplies it by `offset` plus a weight.

    That sum is kept in float32, since 16 bits would round most of a small weight away.
    """

    def __init__(self, loader: Loader, size: int | None = None, *, offset: float = 0, has_weight: bool = True) -> None:
        self._kernels, self._epsilon, size = loader.kernels, loader.sizes.epsilon, size or loader.sizes.hidden
        self.weight = (
            loader.vector("weight", size) + offset if has_weight else torch.ones(size, device=loader.kernels.device)
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Normalize `x` in place, and return it."""
        return normalize(x, self.weight, self._epsilon)

    def add_and_normalize(self, update: Tensor, residual: Tensor) -> Tensor:
        """Add `update` to `residual`. Returns the norm of the sum, which has taken the place of `update`."""
        self._kernels.add_and_normalize(update, residual, self.weight, self._epsilon)
        return update


def normalize(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalize the last dimension in place. `weight` may have further ones, such as a head's."""
    return torch.mul(torch.rms_norm(x, x.shape[-1:], eps=epsilon), weight, out=x)
