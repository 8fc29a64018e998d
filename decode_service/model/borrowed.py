"""Runs an architecture that the tuned decoder does not know: transformers' own model, with this engine's attention.

That is right only if tokens meet nowhere but in attention of a kind that the kernels compute. No configuration says so
for certain, so each model has to reproduce its own logits before it is served.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM

from decode_service.kernels import linear
from decode_service.model.batch import Batch, Span
from decode_service.model.checkpoint import Checkpoint, first_line
from decode_service.model.pool import Pool
from decode_service.model.sizes import Sizes
from shared.jit import Floats
from shared.serving import StartupError

_NAME = "guiderail"
_TOLERANCE = 1e-3  # As a share of the logits' range.
_PROBE_TOKENS = 12


class Borrowed:
    """It has logits for the first `vocabulary_size` tokens only."""

    def __init__(
        self, checkpoint: Checkpoint, vocabulary_size: int, pool: Pool, kind: type[linear.Linear] | None = None
    ) -> None:
        self._vocabulary_size = vocabulary_size
        try:
            self._model = _load(checkpoint)
            probes = torch.randint(vocabulary_size, (2, _PROBE_TOKENS), generator=torch.Generator().manual_seed(0))
            with torch.inference_mode():
                expected = self._model(probes, use_cache=False).logits[:, -1, :vocabulary_size].numpy()
            self.kind = _use_fast_products(self._model, kind)
            self._model.set_attn_implementation(_NAME)
            self._check(pool.sizes, probes.tolist(), expected)
        except Exception as error:  # Foreign code raises many kinds.
            name = checkpoint.config.model_type
            raise StartupError(f"cannot serve the {name} model in {checkpoint.folder}: {first_line(error)}") from None
        self._pool = pool

    @torch.inference_mode()
    def __call__(self, batch: Batch) -> Floats:
        tokens, positions, wanted = (
            torch.tensor(part).long() for part in (batch.tokens, batch.positions, batch.wanted)
        )
        paging = self._pool, self._pool.reads(batch)
        outputs = self._model(
            tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=wanted, paging=paging
        )
        return np.asarray(outputs.logits[0, :, : self._vocabulary_size].contiguous().numpy())

    def _check(self, sizes: Sizes, probes: list[list[int]], expected: Floats) -> None:
        """Two texts, packed together, and each split over two passes."""
        self._pool, half = Pool(sizes, 2 * _PROBE_TOKENS), _PROBE_TOKENS // 2
        texts = list(zip(probes, np.arange(2 * _PROBE_TOKENS, dtype=np.int32).reshape(2, -1), strict=True))
        self(Batch.pack([Span(tokens[:half], slots[:half], ()) for tokens, slots in texts]))
        logits = self(Batch.pack([Span(tokens[half:], slots, [half - 1]) for tokens, slots in texts]))
        if logits.shape != expected.shape or not np.abs(logits - expected).max() <= _TOLERANCE * np.ptp(expected):
            raise ValueError("with packed requests, its logits are not those that transformers computes")


def _load(checkpoint: Checkpoint) -> Any:
    options = {"attn_implementation": "eager", "use_safetensors": True, "trust_remote_code": False}
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=torch.float32, output_loading_info=True, **options
    )
    model, report = loaded
    if report["missing_keys"]:
        raise ValueError(f"its files do not hold {min(report['missing_keys'])}")
    return model.requires_grad_(False)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any) -> tuple[Tensor, None]:
    """As transformers calls it, with `[1, head, row, size]`."""
    pool, reads = options["paging"]
    sizes, layer, rows = pool.sizes, pool.layers[module.layer_idx], len(reads.batch.slots)
    expected = [(1, heads, rows, sizes.head) for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads)]
    if [query.shape, key.shape, value.shape] != expected:  # Kernels trust shapes.
        raise ValueError("its attention heads are not of the sizes that config.json implies")
    query, key, value = (nn.functional.pad(part[0], (0, sizes.width - sizes.head)) for part in (query, key, value))
    layer.keys[:, reads.batch.slots], layer.values[:, reads.batch.slots] = key.numpy(), value.numpy()
    sinks = None if options.get("s_aux") is None else options["s_aux"].view(sizes.heads).numpy()
    scale, cap = options.get("scaling") or sizes.head**-0.5, options.get("softcap") or 0
    return layer.attend(query.transpose(0, 1).contiguous().numpy(), reads, scale, cap, sinks)[None].contiguous(), None


AttentionInterface.register(_NAME, _attend)


class _Product(nn.Module):
    def __init__(self, kind: type[linear.Linear], weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._product, self._bias = kind(weight), bias
        self.weight = torch.empty(0)  # Some models ask a layer for its dtype.

    def forward(self, x: Tensor) -> Tensor:
        out = self._product(x.flatten(0, -2).contiguous())
        return (out if self._bias is None else out.add_(self._bias)).view(*x.shape[:-1], out.shape[1])


def _use_fast_products(model: nn.Module, kind: type[linear.Linear] | None) -> type[linear.Linear]:
    names = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    weights = (model.get_parameter(f"{name}.weight") for name in names)
    dtype = torch.bfloat16 if all(torch.equal(one.bfloat16().float(), one) for one in weights) else torch.float32
    kind = kind or linear.fastest(model.get_parameter(f"{names[0]}.weight").to(dtype))
    for name in names:
        layer: Any = model.get_submodule(name)
        model.set_submodule(name, _Product(kind, layer.weight.data.to(dtype), layer.bias))
    return kind
