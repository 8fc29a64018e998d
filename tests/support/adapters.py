"""LoRA adapters with random weights, saved by PEFT."""

import peft
import torch
from safetensors.torch import save_file

from decode_service.checkpoint.peft import read_adapter
from tests.support.logits import reference_model

# They differ in rank, in their scaling, and in the modules and layers that they change.
SETTINGS = (
    {
        "r": 16,
        "lora_alpha": 32,
        "target_modules": r".*(self_attn|mlp|linear_attn)\.(\w+_proj|in_proj_\w+)|.*per_layer_(input_gate|projection)",
    },
    {"r": 3, "use_rslora": True, "target_modules": r".*\.(q|v|qkv)_proj"},
    {
        "r": 8,
        "target_modules": ["o_proj", "k_proj"],
        "layers_to_transform": [1],
        "rank_pattern": {"k_proj": 5},
        "alpha_pattern": {"self_attn.o_proj": 20},
    },
)


def save_adapter(folder, base, seed=0, **settings):
    torch.manual_seed(seed)
    model = peft.get_peft_model(reference_model(base), peft.LoraConfig(**settings or SETTINGS[0]))
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return folder


def adapted_models(base, lora, config):
    """Store an adapter of each kind for a model's slots, numbered from 1. Returns PEFT's models, after the base."""
    models = [reference_model(base)]
    for number, settings in enumerate(SETTINGS, 1):
        folder = save_adapter(config.store / str(number), base, number, **settings)
        save_file(read_adapter(folder, lora.shapes, 16), config.path_of(number))
        models.append(peft.PeftModel.from_pretrained(reference_model(base), folder))
    return models
