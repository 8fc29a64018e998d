"""Times each way to multiply, over the matrices of all of a model's layers."""

import timeit

import torch
import typer
from rich.console import Console
from rich.table import Table

from decode_service.checkpoint.checkpoint import Checkpoint
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.kernels.cpu import linear
from decode_service.kernels.interface import MatMul

ROWS = (1, 4, 32, 512)


def _seconds(layers: list[MatMul], x: torch.Tensor) -> float:
    return min(timeit.repeat(lambda: [layer(x) for layer in layers], number=1, repeat=3))


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    sizes = ModelDimensions.of(Checkpoint.find(model).config)
    shapes = (
        ((sizes.heads + 2 * sizes.kv_heads) * sizes.head, sizes.hidden),
        (sizes.hidden, sizes.heads * sizes.head),
        (2 * sizes.inner, sizes.hidden),
        (sizes.hidden, sizes.inner),
    )
    table = Table("dtype", "ms for rows:", *map(str, ROWS), box=None)
    for dtype, matmuls in linear.MATMULS.items():
        for name, matmul in matmuls.items():
            layers = {shape: [matmul(torch.randn(shape).bfloat16()) for _ in range(sizes.layers)] for shape in shapes}
            times = (sum(_seconds(layers[shape], torch.randn(n, shape[1])) for shape in shapes) for n in ROWS)
            table.add_row(str(dtype).removeprefix("torch."), name, *(f"{seconds * 1e3:.0f}" for seconds in times))
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
