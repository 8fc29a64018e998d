"""Reads a checkpoint's tensors one at a time.

Kernels trust shapes, so each is checked here. So are types, and that every tensor is used: a quantized weight would
convert to floats without complaint, and give garbage for want of its scales.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from guiderail_shared.runtime.errors import StartupError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32", "F64")
_TABLES = ("I64", "BOOL")  # Of indexes and masks. No weight is packed into these.
# Older versions of transformers saved these, and every version computes them.
_OLD_BUFFER = re.compile(r"(rotary_emb\.(inv_freq|cos_cached|sin_cached)|(attn|attention)\.(masked_)?bias)$")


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
    """The tensors in a folder's safetensors files, by name. `unread` names those that nobody has asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        for path in sorted(path for pattern in weight_patterns(folder) for path in folder.glob(pattern)):
            try:
                with safe_open(path, "pt") as tensors:
                    types = {name: tensors.get_slice(name).get_dtype() for name in tensors.offset_keys()}
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None
            for name, dtype in types.items():
                _check_type(name, dtype)
                self._files[name] = path
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def get(self, name: str, *shape: int, part: tuple[slice, ...] = ()) -> Tensor:
        """Read a tensor, which must have this shape, or only a part of it."""
        if name not in self._files:
            raise StartupError(f"no model*.safetensors in {self._folder} holds {name}")
        with safe_open(self._files[name], "pt") as tensors:
            mapped: Tensor = tensors.get_tensor(name)
        if mapped.shape != torch.Size(shape):
            raise StartupError(f"{name} has the shape {tuple(mapped.shape)}, but config.json implies {shape}")
        self.unread.discard(name)
        # The copy lets the file's mapping go, which would otherwise hold a second copy of the model in memory.
        return mapped[part].clone(memory_format=torch.contiguous_format)


def _check_type(name: str, dtype: str) -> None:
    is_table = dtype in _TABLES and not name.endswith((".weight", ".bias"))
    if not (dtype in _FLOATS or is_table or _OLD_BUFFER.search(name)):
        raise StartupError(f"{name} is stored as {dtype}, and quantized checkpoints are not supported")
