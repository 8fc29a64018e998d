"""gpt-oss, with its experts in MXFP4 as published, or in 16 bits."""

import torch
from torch import Tensor

from decode_service.checkpoint.layouts import ALL, read_mxfp4_expert
from decode_service.kernels.interface import Activation
from decode_service.layers.attention import Attention
from decode_service.layers.experts import Experts, ExpertWeights, SoftmaxRouter
from decode_service.layers.loader import Loader
from decode_service.models.decoder import FeedForward
from decode_service.models.llama import LlamaModel
from decode_service.quantization.weight import Weight, join


class _ClampedExperts(Experts):
    """Experts with biases, which clamp their gates and ups. In the checkpoint, each gate is followed by its up."""

    def __init__(self, block: Loader) -> None:
        config, kernels, loader = block.config, block.kernels, block / "experts"
        count, hidden, inner = config.num_local_experts, loader.sizes.hidden, loader.sizes.expert_inner
        own = loader.tp_group.part(inner)
        gates_then_ups = torch.cat([2 * torch.tensor(own) + offset for offset in (0, 1)])
        weights = ExpertWeights(
            _load(loader, "gate_up_proj", (count, 2 * inner, hidden), gates_then_ups, ALL),
            _load(loader, "down_proj", (count, hidden, inner), torch.arange(hidden), slice(own.start, own.stop)),
        )
        router = SoftmaxRouter(block, "router", count, config.num_experts_per_tok, has_bias=True)
        super().__init__(kernels, router, weights, Activation.SILU)
        biases = (
            loader.get("gate_up_proj_bias", count, 2 * inner)[:, gates_then_ups],
            loader.get("down_proj_bias", count, hidden) * (not loader.tp_group.rank),  # The ranks are summed.
        )
        self._gate_up_bias, self._down_bias = (one.to(kernels.device, kernels.activation_dtype) for one in biases)
        self._slope, self._limit = config.swiglu_alpha, config.swiglu_limit

    def apply(self, copies: Tensor, ends: Tensor, experts: Tensor) -> Tensor:
        gate_up = self._gate_up(copies, ends).add_(self._gate_up_bias[experts]).clamp_(max=self._limit)
        gate, up = gate_up.chunk(2, 1)
        gated = (gate * self._slope).sigmoid_().mul_(gate).mul_(up.clamp_(min=-self._limit).add_(1))
        return self._down(gated, ends).add_(self._down_bias[experts])


class GptOssModel(LlamaModel):
    """A Llama with experts, attention sinks, and a window in every other layer."""

    def attention(self, loader: Loader, index: int) -> Attention:
        has_bias = self.config.attention_bias
        return Attention(loader, self.rope, qkv_bias=has_bias, out_bias=has_bias, has_sinks=True)

    def mlp(self, layer: Loader, index: int) -> FeedForward:
        return _ClampedExperts(layer / "mlp")


def _load(loader: Loader, name: str, shape: tuple[int, int, int], rows: Tensor, columns: slice) -> Weight:
    """Load some rows and columns of a stack of experts. In 16 bits, it is stored transposed."""
    count, outputs, inputs = shape
    if f"{name}_blocks" not in loader:
        return loader.rounded(loader.get(name, count, inputs, outputs, part=(ALL, columns)).mT[:, rows].contiguous())
    experts = [
        read_mxfp4_expert(loader.weights, loader.prefix + name, one, shape, rows, columns) for one in range(count)
    ]
    return join(experts, stacks=True)
