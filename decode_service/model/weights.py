"""Reads a checkpoint's tensors one at a time. Kernels trust shapes, so each is checked here."""

from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from shared.serving import StartupError


class Weights:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, Path] = {}
        for path in sorted(folder.glob("model*.safetensors")):
            try:
                with safe_open(path, "pt") as tensors:
                    self._files |= dict.fromkeys(tensors.keys(), path)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def get(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise StartupError(f"no model*.safetensors in {self._folder} holds {name}")
        # The copy lets the file's mapping go, which would otherwise hold a second copy of the model in memory.
        with safe_open(self._files[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name).clone()
        if tensor.shape != torch.Size(shape):
            raise StartupError(f"{name} has the shape {tuple(tensor.shape)}, but config.json implies {shape}")
        return tensor
