"""Measures the memory that a model's weights take on a CPU, once loaded and while loading, beside its files' size."""

import resource

import psutil
import typer

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.config import ModelOptions
from decode_service.kernels.cpu.backend import NumbaKernels
from decode_service.layers.parallel import TensorParallelGroup
from decode_service.models.registry import load_model


def main(model: str, quantization: str | None = None) -> None:
    checkpoint = Checkpoint.find(model, ModelOptions(quantization=quantization))
    files = sum(path.stat().st_size for path in checkpoint.folder.glob("model*.safetensors"))
    before = psutil.Process().memory_info().rss
    _loaded = load_model(checkpoint, checkpoint.config.vocab_size, NumbaKernels(), TensorParallelGroup())
    kept = psutil.Process().memory_info().rss - before
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before  # Linux counts in KiB.
    print(f"GB in the files: {files / 1e9:.2f}, once loaded: {kept / 1e9:.2f}, at the peak: {peak / 1e9:.2f}")


if __name__ == "__main__":
    typer.run(main)
