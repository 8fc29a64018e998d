"""Times compiling and masking as one bound or one enum grows tenfold."""

import json
from collections.abc import Callable
from random import Random
from string import ascii_lowercase
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks.mask_engines import Guiderail
from benchmarks.maskbench import Case, Llama3
from benchmarks.masks import measure

_SIZES = (400, 4_000, 40_000)
_REPEATS = 5


def _words(size: int, seed: int) -> list[str]:
    random = Random(f"{size} {seed}")
    return ["".join(random.choices(ascii_lowercase, k=8)) for _ in range(size)]


# A schema and an instance. Each seed gives a new grammar, so that every run is cold.
_KINDS: dict[str, Callable[[int, int], tuple[Any, Any]]] = {
    "maxLength": lambda size, seed: ({"type": "string", "maxLength": size + seed}, " ".join(_words(20, 0))),
    "maxItems": lambda size, seed: ({"items": {"type": "integer"}, "maxItems": size + seed}, list(range(30))),
    "enum": lambda size, seed: ({"items": {"enum": (words := _words(size, seed))}}, words[:20]),
}


def main() -> None:
    tokenizer, table = Llama3(), Table("first mask ms, cold mean µs", *(f"{size:,}" for size in _SIZES), box=None)
    engine = Guiderail(tokenizer)
    for name, make in _KINDS.items():
        cells = []
        for size in _SIZES:
            pairs = (make(size, seed) for seed in range(_REPEATS))
            runs = [measure(engine, tokenizer, Case(name, one, [(True, json.dumps(value))])) for one, value in pairs]
            assert all(run.outcome == "pass" for run in runs)
            first, cold = min(run.first_mask for run in runs), min(sum(run.cold) / len(run.cold) for run in runs)
            cells.append(f"{first * 1e3:.1f}, {cold * 1e6:.0f}")
        table.add_row(name, *cells)
    Console().print(table)


if __name__ == "__main__":
    main()
