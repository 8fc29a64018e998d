"""The output layer, from hidden states to logits."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from decode_service.batch import HostLogits
from decode_service.kernels.interface import Kernels, MatMul
from decode_service.layers.linear import Linear
from decode_service.quantization.weight import Weight
from guiderail_shared.jit import Floats, Ints

_STAGGER = 32  # Unused outputs. Without them, the rows of a vocabulary such as 49,152 fall into the same cache sets.


class LMHead:
    """Scores the first `size` tokens. One that `is_tied` can score single tokens, since its weight is at hand.

    Logits are multiplied by `scale`, and then squashed into the range of `cap`, if there is one.
    """

    def __init__(
        self, weight: Weight, size: int, kernels: Kernels, *, is_tied: bool, scale: float = 1, cap: float | None = None
    ) -> None:
        self._scale, self._cap = scale, cap
        self._size = min(size, weight.shape[0])
        self._embedding = weight if is_tied and isinstance(weight, Tensor) else None
        if isinstance(weight, Tensor) and kernels.device.type == "cuda":
            weight = weight[: size + -size % 8]  # For cuBLAS's fast kernels.
        elif isinstance(weight, Tensor) and weight.dtype == torch.bfloat16:  # Every product copies such a weight.
            weight = torch.nn.functional.pad(weight[:size], (0, 0, 0, _STAGGER))
        self._product = Linear(kernels, [weight])

    def __call__(self, hidden: Tensor) -> Tensor:
        """Compute logits in the kernels' dtype. The rows may have gaps between them."""
        return self._logits(self._product, hidden)[:, : self._size]

    def rows(self, hidden: Tensor, narrow: Mapping[int, Ints]) -> HostLogits:
        """Compute logits on the host, where a `narrow` row needs only those of the given tokens."""
        if not narrow or self._embedding is None:
            return self(hidden).float()
        wide = [row for row in range(len(hidden)) if row not in narrow]
        # Such rows mostly ask for the same punctuation, so one product over all of their tokens serves them.
        tokens = np.bincount(np.concatenate([*narrow.values()])).nonzero()[0].astype(np.int32)
        weight = self._embedding[tokens].float()
        few = self._logits(lambda x: x @ weight.T, hidden[[*narrow]]).numpy()
        many = self(hidden[wide]).float().numpy() if wide else ()
        return _SparseRows(dict(zip(wide, many, strict=True)), dict(zip(narrow, few, strict=True)), tokens, self._size)

    def _logits(self, product: MatMul, hidden: Tensor) -> Tensor:
        logits = product(hidden if self._scale == 1 else hidden * self._scale)
        return logits.div_(self._cap).tanh_().mul_(self._cap) if self._cap else logits


class _SparseRows:
    """Widens a narrow row only when it is read. A dense array of them costs more in page faults than they save."""

    def __init__(self, wide: dict[int, Floats], narrow: dict[int, Floats], tokens: Ints, size: int) -> None:
        self._wide, self._narrow, self._tokens, self._size = wide, narrow, tokens, size

    def __getitem__(self, row: int) -> Floats:
        if row in self._wide:
            return self._wide[row]
        logits = np.zeros(self._size, np.float32)
        logits[self._tokens] = self._narrow[row]
        return logits
