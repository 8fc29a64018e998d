"""Writes a quantized copy of a model with compressed-tensors, by rounding to the nearest code. It needs no data."""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer


def compress(model: Any, preset: str, ignore: tuple[str, ...] = ("lm_head",)) -> Any:
    """Quantize a model's linear layers in place, and return the compressor that can describe or undo that."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"all": scheme}, ignore=[*ignore]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            low, high = _ranges(module.weight.data, scheme.weights, module.weight_scale.shape)
            scales, zeros = calculate_qparams(low, high, scheme.weights)
            module.weight_scale.data.copy_(scales)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def _ranges(weight: Tensor, settings: Any, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Find the least and the greatest of the entries that share each scale."""
    rows, columns = shape if len(shape) == 2 else (1, 1)
    height, width = settings.block_structure or (len(weight) // rows, weight.shape[1] // columns)
    padded = functional.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
    blocks = padded.view(rows, height, columns, width)
    return blocks.amin((1, 3)).view(shape), blocks.amax((1, 3)).view(shape)


def main(
    model: str, folder: Path, preset: Annotated[str, typer.Option(help="One of that library's schemes.")] = "W4A16_ASYM"
) -> None:
    loaded = AutoModelForCausalLM.from_pretrained(model)
    compressor = compress(loaded, preset)
    loaded.save_pretrained(folder)
    compressor.update_config(str(folder))
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
