"""Runs an architecture that has no file here: transformers' own model, with this engine's attention.

That is right only if tokens meet nowhere but in attention of a kind that the kernels compute. No configuration says so
for certain, so each model has to reproduce its own logits before it is served.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM

from decode_service.batch import ForwardBatch, HostLogits, SequenceRows
from decode_service.checkpoint.checkpoint import Checkpoint, first_line
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.checkpoint.weights import check_all_used
from decode_service.kernels.interface import Kernels
from decode_service.layers.inputs import ModelInputs
from decode_service.layers.kv_pool import Heads, KVPool
from decode_service.layers.linear import Linear
from decode_service.layers.parallel import AllReduce
from decode_service.models.staging import stage
from guiderail_shared.jit import Ints
from guiderail_shared.runtime.errors import StartupError

_NAME = "guiderail"
_TOLERANCES = {4: 1e-3, 2: 5e-2}  # As a share of the logits' range, by the bytes of a number.
_PROBE_TOKENS = 12


class TransformersModel:
    """Adapts a model of transformers to `CausalLM`. It has logits for the first `vocabulary_size` tokens only."""

    def __init__(self, checkpoint: Checkpoint, vocabulary_size: int, pool: KVPool) -> None:
        self.pool, self._vocabulary_size, kernels = pool, vocabulary_size, pool.kernels
        for layer in range(checkpoint.config.num_hidden_layers):
            sizes = ModelDimensions.of(checkpoint.config, layer)
            pool.add_layer(Heads(sizes.heads, sizes.kv_heads, sizes.head), sizes.window)
        try:
            self._model = _load(checkpoint, kernels.activation_dtype).to(kernels.device)
            probes = torch.randint(vocabulary_size, (2, _PROBE_TOKENS), generator=torch.Generator().manual_seed(0))
            with torch.inference_mode():
                expected = self.compute_logits(self._model(probes.to(kernels.device), use_cache=False).logits[:, -1])
            _replace_linears(self._model, kernels)
            self._model.set_attn_implementation(_NAME)
            self._check(probes.tolist(), expected)
        except Exception as error:  # Foreign code raises many kinds.
            name = checkpoint.config.model_type
            raise StartupError(f"cannot serve the {name} model in {checkpoint.folder}: {first_line(error)}") from None

    @torch.no_grad()
    def forward(self, inputs: ModelInputs, wanted: Tensor | None) -> Tensor:
        tokens, positions = inputs.tokens[None].long(), inputs.positions[None].long()
        rows = 0 if wanted is None else wanted.long()
        outputs = self._model(
            tokens, position_ids=positions, use_cache=False, logits_to_keep=rows, paging=(self.pool, inputs)
        )
        logits: Tensor = outputs.logits[0]
        return logits

    def all_reduces(self, rows: int, wanted: int) -> list[AllReduce]:
        return []  # It runs on one rank.

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return hidden[:, : self._vocabulary_size].float().contiguous()

    def host_logits(self, hidden: Tensor, narrow: Mapping[int, Ints]) -> HostLogits:
        return self.compute_logits(hidden)

    def _check(self, probes: list[list[int]], expected: Tensor) -> None:
        """Compare with transformers' logits, for two texts that are packed together and run in two chunks."""

        def run(spans: list[SequenceRows]) -> Tensor:
            return self.compute_logits(self.forward(*stage(ForwardBatch.pack(spans), self.pool)))

        self.pool.allocate(2 * _PROBE_TOKENS)
        half, slots = _PROBE_TOKENS // 2, np.arange(2 * _PROBE_TOKENS, dtype=np.int32).reshape(2, -1)
        run([SequenceRows(tokens[:half], own[:half], ()) for tokens, own in zip(probes, slots, strict=True)])
        logits = run([SequenceRows(tokens[half:], own, [half - 1]) for tokens, own in zip(probes, slots, strict=True)])
        tolerance = _TOLERANCES[self.pool.kernels.dtype.itemsize] * (expected.max() - expected.min())
        if logits.shape != expected.shape or not (logits - expected).abs().max() <= tolerance:
            raise ValueError("with packed requests, its logits are not those that transformers computes")


def _load(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    checkpoint.weights()  # It checks their types, which transformers would convert unasked.
    options = {"attn_implementation": "eager", "use_safetensors": True, "trust_remote_code": False}
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, config=checkpoint.config, dtype=dtype, output_loading_info=True, **options
    )
    model, report = loaded
    if report["missing_keys"]:
        raise ValueError(f"its files do not hold {min(report['missing_keys'])}")
    check_all_used(report["unexpected_keys"])
    return model.requires_grad_(False)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any) -> tuple[Tensor, None]:
    """Compute paged attention in place of transformers' own, which passes tensors as `[1, head, row, size]`."""
    pool, inputs = options["paging"]
    layer, kernels = pool.layers[module.layer_idx], pool.kernels
    heads, kv_heads, size = layer.heads
    expected = [(1, count, len(inputs.slots), size) for count in (heads, kv_heads, kv_heads)]
    if [query.shape, key.shape, value.shape] != expected:  # Kernels trust shapes.
        raise ValueError("its attention heads are not of the sizes that config.json implies")
    query, key, value = (nn.functional.pad(part[0], (0, layer.width - size)) for part in (query, key, value))
    layer.keys[:, inputs.slots], layer.values[:, inputs.slots] = key.to(kernels.dtype), value.to(kernels.dtype)
    queries = query.to(kernels.activation_dtype).transpose(0, 1).contiguous()
    sinks = None if options.get("s_aux") is None else options["s_aux"].view(heads).float()
    scale, cap = options.get("scaling") or size**-0.5, options.get("softcap") or 0
    return layer.attend(queries, inputs.attention_metadata, scale, cap, sinks)[None], None


AttentionInterface.register(_NAME, _attend)


class _LinearModule(nn.Module):
    """Takes the place of an `nn.Linear`."""

    def __init__(self, linear: Linear, like: Tensor) -> None:
        super().__init__()
        self._linear = linear
        self.weight = like.new_empty(0)  # Some models ask a layer for its dtype.

    def forward(self, x: Tensor) -> Tensor:
        out = self._linear(x.flatten(0, -2).contiguous())
        return out.view(*x.shape[:-1], out.shape[1])


def _replace_linears(model: nn.Module, kernels: Kernels) -> None:
    """Give each linear layer the kernels' matrix product, on bfloat16 weights if that loses nothing."""
    names = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    weights = (model.get_parameter(f"{name}.weight") for name in names)
    is_narrow = all(torch.equal(one.bfloat16().to(one.dtype), one) for one in weights)
    for name in names:
        layer: Any = model.get_submodule(name)
        linear = Linear(kernels, [layer.weight.data.bfloat16() if is_narrow else layer.weight.data], layer.bias)
        model.set_submodule(name, _LinearModule(linear, layer.weight))
