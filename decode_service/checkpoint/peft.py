"""Reads a LoRA adapter as PEFT saves it, and refuses one that would be served wrongly."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from decode_service.checkpoint.multimodal import text_name

FILES = _CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# Each makes the adapter more than a low-rank term that is added to a linear layer's output.
_UNSUPPORTED = """alora_invocation_tokens arrow_config fan_in_fan_out layer_replication lora_bias modules_to_save
    target_parameters trainable_token_indices use_bdlora use_dora use_qalora"""
# The values of init_lora_weights that leave the base model as it is, which such as PiSSA do not.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_GREATEST = torch.finfo(torch.float16).max  # An infinite weight on a card would spoil the other adapters' rows.

Shapes = Mapping[str, tuple[int, int]]  # The outputs and inputs of each module that an adapter may change.


def read_adapter(folder: Path, shapes: Shapes, most_rank: int) -> dict[str, Tensor]:
    """Return `MODULE.a` and `MODULE.b` for each module, with the scaling in B. Raises `ValueError` with the cause."""
    for name in FILES:
        if not (folder / name).is_file():
            hint = "; adapter_model.bin is a pickle, which is never read" * (folder / "adapter_model.bin").exists()
            raise ValueError(f"it has no {name}{hint}")
    settings, pairs = _read_settings(folder / _CONFIG), _read_pairs(folder / _WEIGHTS, shapes, most_rank)
    tensors: dict[str, Tensor] = {}
    for module, (saved_as, a, b) in sorted(pairs.items()):
        scaling = _alpha(settings, saved_as) / (math.sqrt(len(a)) if settings.get("use_rslora") else len(a))
        tensors |= {f"{module}.a": a.float(), f"{module}.b": b.float() * scaling}
    if large := [name for name, tensor in tensors.items() if not tensor.abs().max() <= _GREATEST]:
        raise ValueError(f"{large[0][:-2]} has weights that are not numbers, or beyond {_GREATEST:,.0f}")
    return tensors


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"its {_CONFIG} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"its {_CONFIG} is not an object")
    if (kind := settings.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"its peft_type is {kind}, and only LORA is supported")
    if names := [name for name in _UNSUPPORTED.split() if settings.get(name)] + ["bias"] * (
        settings.get("bias", "none") != "none"
    ):
        raise ValueError(f"it sets {names[0]}, which is not supported; merge it into its model instead")
    if (start := str(settings.get("init_lora_weights"))).lower() not in _PLAIN_STARTS:
        raise ValueError(
            f"it was started with {start}, which may change the base model; have PEFT convert it to a plain LoRA"
        )
    return settings


def _read_pairs(path: Path, shapes: Shapes, most_rank: int) -> dict[str, tuple[str, Tensor, Tensor]]:
    """Check the tensors' names and shapes, and only then read them. Each module gets its name in PEFT, A and B."""
    try:
        with safe_open(path, "pt") as file:
            names: dict[str, dict[str, str]] = {}
            for name in file.offset_keys():
                if not (found := _TENSOR.fullmatch(name)):
                    raise ValueError(f"it holds {name}, which is not the A or B of a linear layer")
                if module := text_name(found[1]):  # What changes only the sight of images changes no reply.
                    names.setdefault(module, {})[found[2]] = name
            if not names:
                raise ValueError("it holds no tensors for the text model")
            for module, own in names.items():
                stored = {part: file.get_slice(name).get_shape() for part, name in own.items()}
                _check_fit(module, stored, shapes, most_rank)
            return {
                module: (_TENSOR.sub(r"\1", own["A"]), file.get_tensor(own["A"]), file.get_tensor(own["B"]))
                for module, own in names.items()
            }
    except (OSError, SafetensorError) as error:
        raise ValueError(f"its {_WEIGHTS} cannot be read: {error}") from None


def _check_fit(module: str, stored: Mapping[str, list[int]], shapes: Shapes, most_rank: int) -> None:
    if module not in shapes:
        raise ValueError(
            f"it changes {module}, which is not one of this model's projections in attention or a dense MLP"
        )
    if len(stored) < 2:
        raise ValueError(f"it has only one of lora_A and lora_B for {module}")
    (outputs, inputs), rank = shapes[module], next(iter(stored["A"]), 0)
    if not rank or (stored["A"], stored["B"]) != ([rank, inputs], [outputs, rank]):
        raise ValueError(
            f"it was made for another model: {module} has {inputs} inputs and {outputs} outputs here, "
            f"but its A is {stored['A']} and its B {stored['B']}"
        )
    if rank > most_rank:
        raise ValueError(f"its rank for {module} is {rank}, and --max-lora-rank is {most_rank}")


def _alpha(settings: Mapping[str, Any], module: str) -> float:
    """Find a module's alpha. A key of `alpha_pattern` is a regex for the last parts of its name."""
    try:
        patterns = (settings.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return float(next(own, settings.get("lora_alpha", 8)))
    except (AttributeError, TypeError, ValueError, re.error) as error:
        raise ValueError(f"its lora_alpha or alpha_pattern cannot be read: {error}") from None
