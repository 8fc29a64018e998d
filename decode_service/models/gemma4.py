"""Gemma 4's text model, in all its sizes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from decode_service.kernels import reference
from decode_service.layers.attention import Attention
from decode_service.layers.experts import Experts, ExpertWeights, SoftmaxRouter
from decode_service.layers.inputs import ModelInputs
from decode_service.layers.kv_pool import KVLayer
from decode_service.layers.linear import ColumnParallelLinear, ReplicatedLinear, RowParallelLinear, Sharded
from decode_service.layers.loader import Loader
from decode_service.layers.mlp import MLP
from decode_service.layers.norm import RMSNorm
from decode_service.layers.rotary import RotaryEmbedding, Rotate
from decode_service.models.decoder import DecoderLayer, DecoderModel, Finish, Mixer, Scales


class _KeysAsValues(Attention):
    """Attention whose values are its keys, as those are before their norm and RoPE."""

    def projections(self, q: Sharded, k: Sharded, v: Sharded) -> list[Sharded]:
        return [q, k]

    def project(self, x: Tensor, inputs: ModelInputs) -> Tensor:
        queries_and_keys = super().project(x, inputs)
        return torch.cat([queries_and_keys, queries_and_keys[:, self.heads.queries :]], 1)


class _SharedKVAttention:
    """Attention that has only queries, and reads the keys and values of an earlier layer."""

    def __init__(self, loader: Loader, rope: RotaryEmbedding, cache: KVLayer) -> None:
        sizes, has_bias = loader.sizes, loader.config.attention_bias
        q, out = (
            Sharded.of(f"{part}_proj", sizes.heads, loader.tp_group.shard(sizes).heads, sizes.head) for part in "qo"
        )
        self._queries = ColumnParallelLinear(loader, sizes.hidden, [q], has_bias=has_bias)
        self.out = RowParallelLinear(loader, sizes.hidden, out, has_bias=has_bias)
        self._norm, self._rope, self._cache = RMSNorm(loader / "q_norm", sizes.head), rope, cache
        loader.skip("k_proj", "v_proj", "k_norm")

    def __call__(self, x: Tensor, rotate: Rotate, inputs: ModelInputs) -> Tensor:
        size, width = self._cache.heads.size, self._cache.width
        queries = self._norm(self._queries(x, inputs.adapters).unflatten(1, (-1, size)))
        queries = reference.rotate(queries, *rotate(self._rope))
        padded = queries if size == width else functional.pad(queries, (0, width - size))
        return self._cache.attend(padded, inputs.attention_metadata, scale=1).flatten(1)


class Gemma4Model(DecoderModel):
    """A decoder with norms on both sides of attention and the MLP, whose full layers have larger heads than the others.

    Small ones give each layer an embedding of its own, and their last layers share keys and values. Others have experts
    beside the MLP.
    """

    activation_key = "hidden_activation"

    def __init__(self, loader: Loader, vocabulary_size: int) -> None:
        self._caches: dict[str, KVLayer] = {}  # The latest of each type of layer.
        self._input_size = size = getattr(loader.config, "hidden_size_per_layer_input", 0)
        if size:
            model, width, tokens = (
                loader / "model",
                loader.sizes.layers * size,
                loader.config.vocab_size_per_layer_input,
            )
            self._input_embedding = model.get("embed_tokens_per_layer.weight", tokens, width).to(loader.kernels.device)
            self._input_projection = ReplicatedLinear(model, "per_layer_model_projection", width, loader.sizes.hidden)
            self._input_norm = self.norm(model / "per_layer_projection_norm", size)
        super().__init__(loader, vocabulary_size)

    @classmethod
    def computes(cls, config: Any) -> bool:
        if getattr(config, "hidden_size_per_layer_input", 0) and config.vocab_size_per_layer_input < config.vocab_size:
            return False
        is_drafter = config.num_kv_shared_layers == config.num_hidden_layers  # It reads another model's keys.
        has_gelu: bool = config.hidden_activation == "gelu_pytorch_tanh"
        return has_gelu and not is_drafter and config.use_bidirectional_attention != "all"

    def layer(self, loader: Loader, index: int) -> DecoderLayer:
        is_sharing = index >= loader.sizes.layers - self.config.num_kv_shared_layers
        inner = loader.sizes.inner * (2 if is_sharing and self.config.use_double_wide_mlp else 1)
        layer = DecoderLayer(
            attention_norm=self.norm(loader / "input_layernorm"),
            attention=self._attention(loader / "self_attn", index, is_sharing),
            after_attention=self.norm(loader / "post_attention_layernorm"),
            mlp_norm=self.norm(loader / "pre_feedforward_layernorm"),
            mlp=MLP(loader / "mlp", inner, self.activation),
            after_mlp=self.norm(loader / "post_feedforward_layernorm"),
            finish=self._finish(loader),
        )
        return self._with_experts(loader, layer) if getattr(self.config, "enable_moe_block", False) else layer

    def scales(self) -> Scales:
        return Scales(embedding=self.config.hidden_size**0.5, cap=self.config.final_logit_softcapping)

    def layer_inputs(self, embedded: Tensor, inputs: ModelInputs) -> Tensor:
        if not (size := self._input_size):
            return super().layer_inputs(embedded, inputs)
        projected = self._input_projection(embedded, inputs.adapters).mul_(embedded.shape[1] ** -0.5)
        own = self._input_embedding.index_select(0, inputs.tokens).unflatten(1, (-1, size))
        return self._input_norm(projected.unflatten(1, (-1, size))).add_(own, alpha=size**0.5).mul_(0.5**0.5)

    def _attention(self, loader: Loader, index: int, is_sharing: bool) -> Mixer:
        config, rope, kind = self.config, self.rope_of(loader, index), self.config.layer_types[index]
        if is_sharing:
            return _SharedKVAttention(loader, rope, self._caches[kind])
        norms = [RMSNorm(loader / f"{part}_norm", loader.sizes.head, has_weight=part != "v") for part in "qkv"]
        attention = (_KeysAsValues if config.attention_k_eq_v and kind == "full_attention" else Attention)(
            loader, rope, qkv_bias=config.attention_bias, out_bias=config.attention_bias, scale=1, head_norms=norms
        )
        self._caches[kind] = attention.cache
        return attention

    def _with_experts(self, loader: Loader, layer: DecoderLayer) -> DecoderLayer:
        """Add experts beside a layer's MLP. Both, and the router, scale the same norm by weights of their own."""
        config, hidden, count = self.config, loader.sizes.hidden, self.config.num_experts
        router = SoftmaxRouter(loader / "router", "proj", count, config.top_k_experts)
        boosts = loader.vector("router.per_expert_scale", count)

        def route(x: Tensor) -> tuple[Tensor, Tensor]:
            shares, chosen = router(x)
            return shares * boosts[chosen], chosen

        experts = Experts(loader.kernels, route, ExpertWeights.load(loader / "experts", count), self.activation)
        for_experts, for_router = (
            loader.vector(name, hidden) for name in ("pre_feedforward_layernorm_2.weight", "router.scale")
        )
        weights = torch.stack([layer.mlp_norm.weight, for_experts, for_router * hidden**-0.5])[:, None]
        after_dense, after_experts = (self.norm(loader / f"post_feedforward_layernorm_{number}") for number in (1, 2))

        def mlp(x: Tensor, adapters: Tensor | None) -> Tensor:
            dense, sparse, routed_by = (x * weights).to(x.dtype)
            return torch.cat([layer.mlp(dense, adapters), experts(sparse, adapters, routed_by)], 1)

        def after_mlp(x: Tensor) -> Tensor:
            return layer.after_mlp(after_dense(x[:, :hidden]) + after_experts(x[:, hidden:]))

        return layer._replace(mlp_norm=RMSNorm(loader, has_weight=False), mlp=mlp, after_mlp=after_mlp, mlp_outputs=2)

    def _finish(self, loader: Loader) -> Finish:
        """Load the end of a layer, which adds its own input under a gate, and scales the whole residual."""
        hidden, size, scalar = loader.sizes.hidden, self._input_size, loader.get("layer_scalar", 1).item()
        if size:
            gate = ReplicatedLinear(loader, "per_layer_input_gate", size, hidden)
            projection = ReplicatedLinear(loader, "per_layer_projection", hidden, size)
            norm = self.norm(loader / "post_per_layer_input_norm")

        def finish(x: Tensor, residual: Tensor, own: Tensor, adapters: Tensor | None) -> Tensor:
            if size:
                gates = functional.gelu(gate(residual.add_(x), adapters), approximate="tanh")
                x = norm(projection(gates.mul_(own), adapters))
            residual *= scalar
            return x.mul_(scalar)

        return finish
