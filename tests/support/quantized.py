"""Tiny quantized checkpoints, written by their formats' own libraries.

Each has a folder `decoded` inside, with a plain copy of the model whose weights those libraries have decoded.
"""

import json
import re
import shutil
from functools import partial

import torch
from auto_round import AutoRound
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from benchmarks.quantize import compress
from tests.support.families import CASES
from tests.support.models import byte_tokenizer, save_tiny_model

# Two ranks part in the middle of a group of 128, and the keys and values fill only half of a block.
SIZES = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "dtype": torch.float32}


def plain_model(folder, family="llama", **options):
    save_tiny_model(folder / "decoded", family, **SIZES | options)
    byte_tokenizer().save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder / "decoded")


def change_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def change_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def compressed_tensors(folder, preset, ignore=("lm_head",), **options):
    compressor = compress(model := plain_model(folder, **options), preset, ignore)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    weights = model.state_dict()
    change_tensors(folder / "decoded", lambda old: {name: weights[name].float() for name in old})


def renamed_fp8(folder, preset, scale, config=None, file=None):
    """The same numbers as compressed-tensors has, under another layout's names."""
    compressed_tensors(folder, preset)
    change_tensors(folder, lambda old: {name.replace("weight_scale", scale): value for name, value in old.items()})
    change_config(folder, quantization_config=config)
    if file:
        (folder / "hf_quant_config.json").write_text(json.dumps(file))


def auto_round(folder, layout, **settings):
    model = plain_model(folder)
    rounder = AutoRound(model, byte_tokenizer(), iters=0, disable_opt_rtn=True, amp=False, **settings)
    weights = {name: value.clone() for name, value in rounder.quantize()[0].state_dict().items()}
    change_tensors(folder / "decoded", lambda old: {name: weights[name].float() for name in old})
    rounder.save_quantized(str(folder / "written"), format=layout)
    (written,) = {path.parent for path in (folder / "written").rglob("model*.safetensors")}
    shutil.copytree(written, folder, dirs_exist_ok=True)


def gptq_in_act_order(folder):
    """Each input is moved to a random group, and the plain copy is given that group's scale."""
    auto_round(folder, "auto_gptq", bits=4, group_size=32, sym=True)
    tensors, plain = (load_file(one / "model.safetensors") for one in (folder, folder / "decoded"))
    for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
        scales, groups = tensors[f"{module}.scales"].float(), torch.arange(plain[f"{module}.weight"].shape[1]) // 32
        moved = groups[torch.randperm(len(groups))]
        tensors[f"{module}.g_idx"] = moved.int()
        plain[f"{module}.weight"] *= (scales[moved] / scales[groups]).T
    change_tensors(folder, lambda _: tensors)
    change_tensors(folder / "decoded", lambda _: plain)


def some_layers(folder, case, pattern, preset, config=None, scale="weight_scale", **options):
    """Pass each weight whose name matches through compressed-tensors as a linear module, and keep all names."""
    save_tiny_model(folder / "decoded", case.split()[0], **CASES[case] | SIZES | options)
    shutil.copytree(folder / "decoded", folder, dirs_exist_ok=True)
    tensors = load_file(folder / "decoded/model.safetensors")
    names = [name.removesuffix(".weight") for name in tensors if re.search(rf"{pattern}\.weight", name)]
    layers = torch.nn.Sequential(*(torch.nn.Linear(*tensors[f"{name}.weight"].shape[::-1], False) for name in names))
    layers.load_state_dict({f"{index}.weight": tensors.pop(f"{name}.weight") for index, name in enumerate(names)})

    def with_layers():
        parts = {
            f"{name}.{part.replace('weight_scale', scale)}": value
            for name, one in zip(names, layers, strict=True)
            for part, value in one.state_dict().items()
        }
        return tensors | {name: value.contiguous() for name, value in parts.items()}

    compressor = compress(layers, preset, ())
    save_file(with_layers(), folder / "model.safetensors", {"format": "pt"})
    compressor.update_config(str(folder))
    if config:
        change_config(folder, quantization_config=config)
    compressor.decompress_model(layers)
    change_tensors(folder / "decoded", lambda old: {name: with_layers()[name] for name in old})


def gpt_oss(folder):
    """Random blocks and scales, which transformers decodes."""
    save_tiny_model(
        folder / "decoded", "gpt_oss", **CASES["gpt_oss"] | SIZES | {"intermediate_size": 96, "num_experts_per_tok": 5}
    )
    shutil.copytree(folder / "decoded", folder, dirs_exist_ok=True)
    tensors, decoded = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        decoded[name] = convert_moe_packed_tensors(blocks, scales).float()
    change_tensors(folder, lambda _: tensors)
    change_tensors(folder / "decoded", lambda old: old | decoded)
    change_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})


BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
ALL_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 384}  # So that no tie is near.
FORMATS = {
    "FP8 by tensor": partial(compressed_tensors, preset="FP8"),
    "FP8 by channel": partial(compressed_tensors, preset="FP8_DYNAMIC", family="phi3", pad_token_id=None),
    "FP8 by block": partial(compressed_tensors, preset="FP8_BLOCK"),
    "W8A8": partial(compressed_tensors, preset="W8A8", family="qwen2"),
    "W8A16": partial(compressed_tensors, preset="W8A16"),
    "W4A16, but for the keys": partial(compressed_tensors, preset="W4A16", ignore=("lm_head", "re:.*k_proj")),
    "W4A16 with zero points, the head too": partial(compressed_tensors, preset="W4A16_ASYM", ignore=()),
    "MXFP4": partial(compressed_tensors, preset="MXFP4A16"),
    "experts in W4A16": partial(
        some_layers, case="qwen3_moe", pattern=r"experts\..*", preset="W4A16_ASYM", **ALL_EXPERTS
    ),
    "gpt-oss": gpt_oss,
    "Qwen3.5 in fp8 by block": partial(
        some_layers,
        case="qwen3_5_moe_text",
        pattern=r"language_model.*(_proj|in_proj_(qkv|z))",
        preset="FP8_BLOCK",
        config=BLOCK_FP8,
        scale="weight_scale_inv",
        **ALL_EXPERTS,
        shared_expert_intermediate_size=128,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
    ),
    "Gemma 4 in W4A16": partial(
        some_layers,
        case="gemma4_text",
        pattern=r"language_model.*(_proj|_projection|_gate)",
        preset="W4A16",
        global_head_dim=64,
        hidden_size_per_layer_input=128,
    ),
    "Ministral 3 in fp8": partial(
        some_layers,
        case="ministral3 wrapped",
        pattern="language_model.*_proj",
        preset="FP8_DYNAMIC",
        config={"quant_method": "fp8", "weight_block_size": None},
        scale="weight_scale_inv",
    ),
    "fp8 by tensor": partial(renamed_fp8, preset="FP8", scale="weight_scale", config={"quant_method": "fp8"}),
    "fp8 by block": partial(
        renamed_fp8,
        preset="FP8_BLOCK",
        scale="weight_scale_inv",
        config=BLOCK_FP8,
    ),
    "ModelOpt": partial(renamed_fp8, preset="FP8", scale="weight_scale", file={"quantization": {"quant_algo": "FP8"}}),
    "AWQ": partial(auto_round, layout="auto_awq", bits=4, group_size=64, sym=False),
    "GPTQ": partial(auto_round, layout="auto_gptq", bits=4, group_size=128, sym=True),
    "GPTQ with zero points": partial(auto_round, layout="auto_gptq", bits=4, group_size=32, sym=False),
    "GPTQ in 8 bits": partial(auto_round, layout="auto_gptq", bits=8, group_size=64, sym=True),
    "GPTQ in act order": gptq_in_act_order,
}
