"""Writes a checkpoint that costs what a full Llama costs to run, and computes what a small core does.

The core has the first dimensions of the residual stream, and a corner of each matrix of the first layers. All other
weights are random, and those that write to the residual stream are so faint that they change no reply. They are not
zeros, on which a card draws less power and runs faster.
"""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

_USUAL, _FAINT = 0.02, 1e-8  # Standard deviations.


def write_stand_in(folder: Path, config: Any, core: Any, tokenizer: Any) -> None:
    """Save a checkpoint of this configuration. Its heads may be a whole number of times as wide as the core's."""
    config, share = copy.deepcopy(config), core.config.hidden_size / config.hidden_size
    config.architectures, config.dtype, config.eos_token_id = ["LlamaForCausalLM"], "bfloat16", tokenizer.eos_token_id
    config.rms_norm_eps = core.config.rms_norm_eps * share
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    embedding = core.model.embed_tokens.weight
    table = _random(config.vocab_size, config.hidden_size, _FAINT, core)
    table[:, : embedding.shape[1]] = embedding[torch.arange(config.vocab_size).clamp(max=len(embedding) - 1)]
    ends = {"model.embed_tokens": table, "model.norm": _norm(config, core.model.norm)}
    files = _save(
        folder / "ends.safetensors", ends if config.tie_word_embeddings else ends | {"lm_head": table.clone()}
    )
    for index in range(config.num_hidden_layers):  # A file for each, so that only one is in memory.
        named = {f"model.layers.{index}.{name}": weight for name, weight in _layer(config, core, index).items()}
        files |= _save(folder / f"layer-{index}.safetensors", named)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def _layer(config: Any, core: Any, index: int) -> dict[str, Tensor]:
    """Make one layer's weights, with the core's layer of that index inside if it has one."""
    hidden, inner, head = config.hidden_size, config.intermediate_size, config.head_dim
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    q, k, v = (_random(count * head, hidden, _USUAL, core) for count in (heads, kv_heads, kv_heads))
    gate, up = (_random(inner, hidden, _USUAL, core) for _ in range(2))
    o, down = (_random(hidden, inputs, _FAINT, core) for inputs in (heads * head, inner))
    norms = [q.new_ones(hidden), q.new_ones(hidden)]
    if index < len(core.model.layers):
        own, small = core.model.layers[index], core.config
        attention, mlp, width, count = own.self_attn, own.mlp, small.hidden_size, small.num_attention_heads
        # Each of the core's heads is the first of a group. In a wider head, every nth number has its RoPE frequency.
        stretch, shape = head // small.head_dim, (count, small.head_dim, width)
        queries = q.view(kv_heads, -1, head, hidden)[:count, 0].zero_()
        queries[:, ::stretch, :width] = attention.q_proj.weight.view(shape) * stretch**0.5
        for target, source in ((k, attention.k_proj), (v, attention.v_proj)):
            target.view(kv_heads, head, hidden)[:count, ::stretch, :width] = source.weight.view(shape)
        o.view(hidden, kv_heads, -1, head)[:width, :count, 0, ::stretch] = attention.o_proj.weight.view(
            width, count, -1
        )
        for target, source in ((gate, mlp.gate_proj), (up, mlp.up_proj), (down, mlp.down_proj)):
            target[: source.out_features, : source.in_features] = source.weight
        norms = [_norm(config, own.input_layernorm), _norm(config, own.post_attention_layernorm)]
    names = [*(f"self_attn.{part}_proj" for part in "qkvo"), *(f"mlp.{part}_proj" for part in ("gate", "up", "down"))]
    names += ["input_layernorm", "post_attention_layernorm"]
    return dict(zip(names, [q, k, v, o, gate, up, down, *norms], strict=True))


def _norm(config: Any, own: Any) -> Tensor:
    """Widen a norm's weight. The faint dimensions lower the mean square, which the weight makes up for."""
    width = len(own.weight)
    weight: Tensor = own.weight.new_ones(config.hidden_size)
    weight[:width] = own.weight * (width / config.hidden_size) ** 0.5
    return weight


def _random(rows: int, columns: int, deviation: float, core: Any) -> Tensor:
    return torch.empty(rows, columns, dtype=torch.bfloat16, device=core.device).normal_(std=deviation)


def _save(path: Path, weights: dict[str, Tensor]) -> dict[str, str]:
    """Write some layers' weights to a file, and return its entries for the index."""
    tensors = {f"{name}.weight": weight.bfloat16().cpu() for name, weight in weights.items()}
    save_file(tensors, path)
    return dict.fromkeys(tensors, path.name)
