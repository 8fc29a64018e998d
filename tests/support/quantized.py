"""Tiny quantized checkpoints, written by their formats' own libraries.

Each has a folder `decoded` inside, with a plain copy of the model whose weights those libraries have decoded.
"""

import json
import shutil
from functools import partial

import torch
from auto_round import AutoRound
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from benchmarks.quantize import compress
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


def experts(folder):
    """Compressed-tensors takes only linear modules, so each expert's weights pass through it as one."""
    sizes = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 384}
    plain_model(folder, "qwen3_moe", **sizes).config.save_pretrained(folder)
    tensors = load_file(folder / "decoded/model.safetensors")
    names = [name.removesuffix(".weight") for name in tensors if ".experts." in name]
    layers = torch.nn.Sequential(*(torch.nn.Linear(*tensors[f"{name}.weight"].shape[::-1], False) for name in names))
    layers.load_state_dict({f"{index}.weight": tensors.pop(f"{name}.weight") for index, name in enumerate(names)})

    def with_layers():
        parts = {
            f"{name}.{part}": value
            for name, one in zip(names, layers, strict=True)
            for part, value in one.state_dict().items()
        }
        return tensors | {name: value.contiguous() for name, value in parts.items()}

    compressor = compress(layers, "W4A16_ASYM", ())
    save_file(with_layers(), folder / "model.safetensors", {"format": "pt"})
    compressor.update_config(str(folder))
    compressor.decompress_model(layers)
    change_tensors(folder / "decoded", lambda old: {name: with_layers()[name] for name in old})


FORMATS = {
    "FP8 by tensor": partial(compressed_tensors, preset="FP8"),
    "FP8 by channel": partial(compressed_tensors, preset="FP8_DYNAMIC", family="phi3", pad_token_id=None),
    "FP8 by block": partial(compressed_tensors, preset="FP8_BLOCK"),
    "W8A8": partial(compressed_tensors, preset="W8A8", family="qwen2"),
    "W8A16": partial(compressed_tensors, preset="W8A16"),
    "W4A16, but for the keys": partial(compressed_tensors, preset="W4A16", ignore=("lm_head", "re:.*k_proj")),
    "W4A16 with zero points, the head too": partial(compressed_tensors, preset="W4A16_ASYM", ignore=()),
    "MXFP4": partial(compressed_tensors, preset="MXFP4A16"),
    "experts in W4A16": experts,
    "fp8 by tensor": partial(renamed_fp8, preset="FP8", scale="weight_scale", config={"quant_method": "fp8"}),
    "fp8 by block": partial(
        renamed_fp8,
        preset="FP8_BLOCK",
        scale="weight_scale_inv",
        config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    ),
    "ModelOpt": partial(renamed_fp8, preset="FP8", scale="weight_scale", file={"quantization": {"quant_algo": "FP8"}}),
    "AWQ": partial(auto_round, layout="auto_awq", bits=4, group_size=64, sym=False),
    "GPTQ": partial(auto_round, layout="auto_gptq", bits=4, group_size=128, sym=True),
    "GPTQ with zero points": partial(auto_round, layout="auto_gptq", bits=4, group_size=32, sym=False),
    "GPTQ in 8 bits": partial(auto_round, layout="auto_gptq", bits=8, group_size=64, sym=True),
    "GPTQ in act order": gptq_in_act_order,
}
