"""Times each way to multiply, over the matrices of all of a model's layers."""

import torch
import typer
from rich.console import Console
from rich.table import Table

from decode_service.kernels.cpu import linear
from decode_service.model.checkpoint import Checkpoint
from decode_service.model.sizes import Sizes

ROWS = (1, 4, 32, 512)


class Obvious:
    def __init__(self, weight: torch.Tensor) -> None:
        self._weight = weight.float()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self._weight)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    sizes = Sizes.of(Checkpoint.find(model).config)
    shapes = (
        ((sizes.heads + 2 * sizes.kv_heads) * sizes.head, sizes.hidden),
        (sizes.hidden, sizes.heads * sizes.head),
        (2 * sizes.inner, sizes.hidden),
        (sizes.hidden, sizes.inner),
    )
    table = Table("ms for rows:", *map(str, ROWS), box=None)
    kinds: list[type[linear.Linear]] = [Obvious, *linear.candidates(torch.bfloat16)]
    for kind in kinds:
        layers = {shape: [kind(torch.randn(shape).bfloat16()) for _ in range(sizes.layers)] for shape in shapes}
        times = (sum(linear.best_time(layers[shape], torch.randn(n, shape[1])) for shape in shapes) for n in ROWS)
        table.add_row(kind.__name__, *(f"{seconds * 1e3:.0f}" for seconds in times))
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
