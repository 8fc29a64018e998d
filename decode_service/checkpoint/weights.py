"""Reads a checkpoint's tensors one at a time.

Kernels trust shapes, so each is checked here. So are types, and that every tensor is used: a quantized weight would
convert to floats without complaint, and give garbage for want of its scales.
"""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from decode_service.checkpoint.multimodal import text_name
from decode_service.checkpoint.quantization_config import Scheme
from guiderail_shared.runtime.errors import StartupError

FLOATS = ("BF16", "F16", "F32", "F64")

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TABLES = ("I64", "BOOL")  # Of indexes and masks. No weight is packed into these.
# Older versions of transformers saved these, and every version computes them.
_OLD_BUFFER = re.compile(r"(rotary_emb\.(inv_freq|cos_cached|sin_cached)|(attn|attention)\.(masked_)?bias)$")
# In a quantized checkpoint, these are for rounding activations, keys and values, or repeat a shape.
_OPTIONAL = re.compile(r"\.(((input|output)_(scale|zero_point))|(activation|[qkv]|kv|prob)_scale|weight_shape)$")


def weight_patterns(folder: Path) -> list[str]:
    """List the patterns of the files that transformers would read, and so of no second copy in another precision."""
    if (folder / _SINGLE).exists():
        return [_SINGLE]
    if (folder / _INDEX).exists():
        return [_SINGLE, *sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))]
    return ["model*.safetensors"]


def check_all_used(unread: Iterable[str]) -> None:
    """Raise `StartupError` if a tensor was left unread, unless it is a buffer that transformers computes itself."""
    if names := sorted(name for name in unread if not _OLD_BUFFER.search(name)):
        others = f" and {len(names) - 1} more tensors" * (len(names) > 1)
        raise StartupError(f"the checkpoint holds {names[0]}{others}, which config.json gives the model no use for")


class Weights:
    """The text model's tensors in a folder's safetensors files. `unread` names those that nobody has asked for."""

    def __init__(self, folder: Path, scheme: Scheme | None = None) -> None:
        self.scheme, self._folder = scheme, folder
        self._tensors: dict[str, _Stored] = {}
        for path in sorted(path for pattern in weight_patterns(folder) for path in folder.glob(pattern)):
            try:
                with safe_open(path, "pt") as tensors:
                    for key in tensors.offset_keys():
                        if name := text_name(key):
                            header = tensors.get_slice(key)
                            self._tensors[name] = _Stored(path, key, header.get_dtype(), tuple(header.get_shape()))
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None
        for name, stored in () if scheme else self._tensors.items():
            _check_unquantized(name, stored.dtype)
        self.unread = {name for name in self._tensors if not (scheme and _OPTIONAL.search(name))}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def stored(self, name: str) -> tuple[str, tuple[int, ...]]:
        """Return a tensor's type, as safetensors names it, and its shape."""
        if name not in self._tensors:
            raise StartupError(f"no model*.safetensors in {self._folder} holds {name}")
        return self._tensors[name][2:]

    def peek(self, name: str) -> Tensor:
        """Map a tensor from its file, unchecked. It does not count as read."""
        with safe_open(self._tensors[name].path, "pt") as tensors:
            mapped: Tensor = tensors.get_tensor(self._tensors[name].key)
        return mapped

    def get(self, name: str, *shape: int, part: tuple[slice, ...] = (), types: Sequence[str] = FLOATS) -> Tensor:
        """Read a tensor, which must have this shape and one of these types, or only a part of it."""
        dtype, own_shape = self.stored(name)
        if dtype not in types:
            raise StartupError(f"{name} is stored as {dtype}, where only {' or '.join(types)} can be read")
        if own_shape != shape:
            raise StartupError(f"{name} has the shape {own_shape}, but config.json implies {shape}")
        self.unread.discard(name)
        # The copy lets the file's mapping go, which would otherwise hold a second copy of the model in memory.
        return self.peek(name)[part].clone(memory_format=torch.contiguous_format)


class _Stored(NamedTuple):
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]


def _check_unquantized(name: str, dtype: str) -> None:
    is_table = dtype in _TABLES and not name.endswith((".weight", ".bias"))
    if not (dtype in FLOATS or is_table or _OLD_BUFFER.search(name)):
        raise StartupError(f"{name} is stored as {dtype}, but no configuration says how the model is quantized")
