"""Finds out from a model's configuration how it is quantized, and refuses by name what cannot be read.

Which layers are quantized, and in how many groups, is left to their tensors to show.
"""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from decode_service.quantization.rounding import ROUNDINGS

Settings = Mapping[str, Any]

_KEY = re.compile(r"quantization|(quant\w*|compression)_config")
_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized")
_COMPRESSED_TYPES = ("float8", "float4", "int8", "int4")
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")


class Scheme(NamedTuple):
    """What the tensors of a quantized checkpoint do not show."""

    method: str
    block: tuple[int, int] | None = None  # The outputs and the inputs that share a scale.
    is_symmetric: bool = False  # Whether GPTQ's zero points are all in the middle, whatever is stored.
    zero_offset: int = 0  # How much less than each of them is stored.


class _UnsupportedError(ValueError):
    """Names a kind of quantization."""


def read_scheme(config: Any, folder: Path, asked: str | None) -> Scheme | None:
    """Return how a checkpoint is quantized, if it is. Raises `ValueError` if that, or what is `asked`, is refused."""
    place, settings = _find_settings(config, folder)
    if not place:
        if asked and asked not in ROUNDINGS:
            raise ValueError(f"it is not quantized, so --quantization can be {' or '.join(ROUNDINGS)}, but not {asked}")
        return None
    unnamed = "modelopt" if "quant_algo" in settings else _FILES.get(place, "an unnamed method")
    method = str(settings.get("quant_method") or unnamed).lower()
    try:
        if method not in _READERS:
            raise _UnsupportedError(method)
        scheme = _READERS[method](settings)
    except _UnsupportedError as error:
        raise ValueError(f"{place} shows that it is quantized with {error}, which is not supported") from None
    if asked and asked.removesuffix("_marlin") != method:
        raise ValueError(f"it is already quantized with {method}, so leave out --quantization {asked}")
    return scheme


def _find_settings(config: Any, folder: Path) -> tuple[str | None, Settings]:
    """Return the first place that speaks of quantization, and what it says."""
    for key, value in sorted(vars(config).items(), reverse=True):  # `quantization_config` comes before the others.
        if value and _KEY.fullmatch(key):
            return f"{key} in config.json", value if isinstance(value, Mapping) else {}
    for path in sorted(folder.glob("*quant*config*.json")):
        return path.name, json.loads(path.read_bytes())
    return "dtype in config.json" if "float8" in str(config.dtype) else None, {}


def _require(what: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise _UnsupportedError(what.format(value))


def _fp8(settings: Settings) -> Scheme:
    _require("FP8 in the format {}", settings.get("fmt", "e4m3"), "e4m3")
    block = settings.get("weight_block_size")
    return Scheme("fp8", (block[0], block[1]) if block else None)


def _modelopt(settings: Settings) -> Scheme:
    algorithm = settings.get("quantization", settings).get("quant_algo")
    _require("ModelOpt's {}", str(algorithm).upper(), *_MODELOPT_ALGORITHMS)
    return Scheme("modelopt", (128, 128))


def _compressed_tensors(settings: Settings) -> Scheme:
    what, blocks = "compressed-tensors' {}", set()
    _require(what, (settings.get("sparsity_config") or {}).get("format", "dense"), "dense")
    if settings.get("transform_config"):
        raise _UnsupportedError(what.format("transforms"))
    for group in (settings.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            _require(what, group.get("format") or settings.get("format"), *_COMPRESSED_FORMATS)
            _require(what, f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}", *_COMPRESSED_TYPES)
            blocks |= {tuple(weights["block_structure"])} if weights.get("block_structure") else set()
    if len(blocks) > 1:
        raise _UnsupportedError(what.format("blocks of several sizes"))
    return Scheme("compressed-tensors", blocks.pop() if blocks else None)


def _awq(settings: Settings) -> Scheme:
    _require("AWQ at {} bits", settings.get("bits", settings.get("w_bit")), 4)
    _require("AWQ in the layout {}", str(settings.get("version") or settings.get("format") or "gemm").lower(), "gemm")
    return Scheme("awq")


def _gptq(settings: Settings) -> Scheme:
    layout = (
        "marlin" if settings.get("is_marlin_format") else settings.get("checkpoint_format") or settings.get("format")
    )
    _require("GPTQ in the layout {}", layout, None, "gptq", "gptq_v2")
    # GPTQModel lets some layers have settings of their own.
    layers = [settings, *({**settings, **(own or {})} for own in (settings.get("dynamic") or {}).values())]
    for own in layers:
        _require("GPTQ at {} bits", own.get("bits"), 4, 8)
    return Scheme("gptq", None, all(own.get("sym") for own in layers), zero_offset=int(layout != "gptq_v2"))


_READERS: dict[str, Callable[[Settings], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: Scheme("mxfp4"),
}
