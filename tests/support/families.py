"""Tiny models of each family that has Guiderail's own code, with the settings that the family adds switched on."""

import torch

from tests.support.models import save_tiny_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 128,
    "short_factor": [1.0, 1.2, 1.5, 2.0, 2.5, 3.0],
    "long_factor": [9.0] * 6,
}
GEMMA3_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
}
GRANITE = {"attention_multiplier": 0.1, "logits_scaling": 2.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.4}
GRANITE4 = GRANITE | {"layer_types": ["attention"] * 2, "shared_intermediate_size": 70, "mamba_n_heads": 4}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
IN_MEMORY = {"save_original_format": False}  # Transformers' own names for the experts, and not the published ones.
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
THREE_AXES = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 2, 2], "mrope_interleaved": True}
QWEN35 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 20,
    "head_dim": 24,
    "rope_parameters": THREE_AXES | {"partial_rotary_factor": 0.5},
}
LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 9,
    "global_head_dim": 40,
    "final_logit_softcapping": 9.0,
}
GPT_OSS = EXPERTS | {"sliding_window": 11, "swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}}


def around(model_type, vision, **settings):
    return {"wrapper": {"model_type": model_type, "vision_config": vision, **settings}}


# By the family, and after a space what sets a second case apart.
CASES = {
    "llama": {"dtype": torch.float32, "tie_word_embeddings": True, "num_key_value_heads": 4, "head_dim": 80},
    "llama biased": {"dtype": torch.float16, "attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    "mistral": {"sliding_window": 41, "num_key_value_heads": 1},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"head_dim": 128, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3_moe partly dense": QWEN_EXPERTS | IN_MEMORY | {"mlp_only_layers": [0], "norm_topk_prob": False},
    "mixtral": EXPERTS | {"dtype": torch.float32, "sliding_window": 33},
    "mixtral stacked": EXPERTS | IN_MEMORY,
    "gemma2": {
        "sliding_window": 30,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 5,
    },
    "gemma3_text": {
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": GEMMA3_ROPES,
        "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 2.0,
    },
    "granite": GRANITE | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "granitemoe": GRANITE | EXPERTS,
    "granitemoehybrid": GRANITE4 | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "granitemoehybrid with experts": GRANITE4 | EXPERTS | IN_MEMORY | {"position_embedding_type": "nope"},
    "phi3": {"pad_token_id": None, "sliding_window": 50},
    "phi3 longrope": {
        "pad_token_id": None,
        "hidden_size": 64,
        "head_dim": 16,
        "rope_parameters": LONGROPE,
        "original_max_position_embeddings": 128,
    },
    "smollm3": {"pad_token_id": None, "no_rope_layer_interval": 2},
    "gemma3_text wrapped": {"sliding_window": 9, **around("gemma3", VISION)},
    "mistral wrapped": around("mistral3", VISION | {"model_type": "pixtral"}, tie_word_embeddings=False),
    "ministral3 wrapped": {
        "rope_parameters": YARN
        | {
            "factor": 32.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.3,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
        **around("mistral3", VISION | {"model_type": "pixtral"}),
    },
    "qwen3_vl_text": {"rope_parameters": THREE_AXES, **around("qwen3_vl", QWEN_VISION, tie_word_embeddings=True)},
    "qwen3_vl_moe_text": QWEN_EXPERTS | {"rope_parameters": THREE_AXES, **around("qwen3_vl_moe", QWEN_VISION)},
    "qwen3_5_text": QWEN35 | around("qwen3_5", QWEN_VISION, tie_word_embeddings=True),
    "qwen3_5_text alone": QWEN35 | {"attention_bias": True, "linear_conv_kernel_dim": 2},
    "qwen3_5_moe_text": QWEN35
    | QWEN_EXPERTS
    | {"shared_expert_intermediate_size": 30}
    | around("qwen3_5_moe", QWEN_VISION),
    "lfm2": LFM | {"block_multiple_of": 16, "conv_bias": True},
    "lfm2_moe": LFM | QWEN_EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm3": LFM
    | {"layer_types": ["conv", "sliding_attention", "full_attention"], "sliding_window": 9, "pad_token_id": None},
    "gemma4_text": GEMMA4
    | {
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 288,
    }
    | around("gemma4", None),
    "gemma4_text with experts": GEMMA4
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 22}
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | around("gemma4", VISION),
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True} | around("gemma4_unified", {}, audio_config={}),
    "gpt_oss": GPT_OSS,
}


def save_case(folder, case, **changes):
    return save_tiny_model(folder, case.split()[0], **CASES[case] | changes)
