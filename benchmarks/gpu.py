"""Runs the parity tests on a card, and then times the engine on random weights.

Drafts and jump-forward are off, so that every step gives each request one token, constrained or not.
"""

import multiprocessing
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from random import Random
from typing import Annotated, Any, NamedTuple

import torch
import typer
from rich.console import Console
from rich.table import Table
from tokenizers import Tokenizer, models

from benchmarks import tickets
from benchmarks.shapes import SHAPES, RandomCheckpoint, vocabulary_of
from benchmarks.snapshots import snapshot_of
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.config import CapacityConfig, FeatureConfig, HardwareConfig
from decode_service.engine.engine import Engine
from decode_service.engine.messages import EngineRequest, KeyedSnapshot, RequestOutput, SamplingParams
from decode_service.startup import loading
from decode_service.startup.setup import RankSetup

_PROMPT, _REPLY, _TIMED_STEPS = 128, 128, 60
_TESTS = "tests/decode_service/kernels/test_triton_kernels.py", "tests/decode_service/runner/test_triton_engine.py"
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_ids = count()


class Figures(NamedTuple):
    floor: float  # These three are seconds for a step.
    plain: float
    constrained: float
    rate: float  # Reply tokens a second, from the first prompt to the last token.


def _prompts(batch: int, size: int) -> list[list[int]]:
    """Make random prompts. None is ever repeated, so none comes from a cache."""
    return [Random(next(_ids)).choices(range(1, size), k=_PROMPT) for _ in range(batch)]


def _submit(engine: Engine, batch: int, size: int, max_tokens: int, snapshot: KeyedSnapshot | None = None) -> list[int]:
    sampling = SamplingParams(max_tokens, temperature=0)
    requests = [
        EngineRequest(next(_ids), prompt, sampling, snapshot, closes=bool(snapshot)) for prompt in _prompts(batch, size)
    ]
    for request in requests:
        engine.add(request)
    return [request.id for request in requests]


def _step_seconds(engine: Engine, batch: int, size: int, snapshot: KeyedSnapshot | None) -> float:
    """The mean of decode steps, the host's work included, once every request has begun its reply."""
    numbers = _submit(engine, batch, size, 3_000, snapshot)
    silent = set(numbers)
    while silent:
        silent -= {event.id for event in engine.step().events}
    engine.step()
    start = time.perf_counter()
    events = [event for _ in range(_TIMED_STEPS) for event in engine.step().events]
    seconds = time.perf_counter() - start
    assert all(isinstance(event, RequestOutput) and not event.finish for event in events)
    for number in numbers:
        engine.remove(number)
    engine.step()
    return seconds * batch / len(events)


def _rate(engine: Engine, batch: int, size: int) -> float:
    start = time.perf_counter()
    _submit(engine, batch, size, _REPLY)
    while not engine.is_idle:
        engine.step()
    return batch * _REPLY / (time.perf_counter() - start)


def _bandwidth() -> float:
    """Bytes read and written a second, in the fastest of ten large copies."""
    source, target = torch.ones(2, 1 << (30 if _DEVICE == "cuda" else 26), dtype=torch.uint8, device=_DEVICE)

    def seconds() -> float:
        start = time.perf_counter()
        target.copy_(source)[0].item()
        return time.perf_counter() - start

    return 2 * len(source) / min(seconds() for _ in range(10))


def _step_bytes(config: Any, batch: int) -> int:
    """Count what a step reads: the layers, the head, and the KV halfway through the timed steps, in 16 bits."""
    sizes = ModelDimensions.of(config)
    layer = sizes.hidden * (3 * sizes.inner + 2 * sizes.head * (sizes.heads + sizes.kv_heads))
    cached = 2 * sizes.kv_heads * sizes.head * batch * (_PROMPT + _TIMED_STEPS // 2)
    return int(2 * (sizes.layers * (layer + cached) + config.vocab_size * sizes.hidden))


def _measure(shape: str, batches: list[int]) -> tuple[str, list[Figures]]:
    checkpoint, bandwidth = RandomCheckpoint.of(shape), _bandwidth()
    vocabulary = vocabulary_of(size := checkpoint.config.vocab_size)
    options = (
        CapacityConfig(max_num_seqs=max(batches)),
        HardwareConfig(),
        FeatureConfig(jump_forward=False, drafts=False),
    )
    setup = RankSetup(checkpoint, vocabulary, Tokenizer(models.BPE()), *options)
    engine = loading.start_engine(setup, loaded := loading.load(setup))
    snapshot, figures = snapshot_of({"type": "array", "items": tickets.schema(), "minItems": 8}, vocabulary), []
    for batch in batches:
        turns = [[_step_seconds(engine, batch, size, own) for own in (None, snapshot)] for _ in range(3)]
        plain, constrained = map(statistics.median, zip(*turns, strict=True))
        floor = _step_bytes(checkpoint.config, batch) / bandwidth
        figures.append(Figures(floor, plain, constrained, max(_rate(engine, batch, size) for _ in range(2))))
    return f"{loading.describe(loaded, 1)}; copies run at {bandwidth / 1e9:,.0f} GB/s", figures


def _measure_apart(shape: str, batches: list[int]) -> tuple[str, list[Figures]]:
    """Measure a shape in a process of its own, which has the whole card."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, shape, batches).result()


def main(
    shape: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(SHAPES)}.", show_default="1B, 8B")] = None,
    batch: Annotated[list[int] | None, typer.Option(min=1, help="Repeatable.", show_default="1, 32, 256")] = None,
    tests: Annotated[bool, typer.Option(help="Run the parity tests first.")] = True,
) -> None:
    if _DEVICE == "cpu" and shape != ["tiny"]:
        raise typer.BadParameter("there is no GPU; only --shape tiny runs without one")
    if tests and subprocess.run([sys.executable, "-m", "pytest", "-q", *_TESTS]).returncode:
        raise typer.Exit(1)
    batches = batch or [1, 32, 256]
    for name in shape or ["1B", "8B"]:
        description, figures = _measure_apart(name, batches)
        print(f"{name}: {description}", flush=True)
        table = Table("batch", "floor ms", "step ms", "to floor", "constrained to plain", "tok/s", box=None)
        for size, own in zip(batches, figures, strict=True):
            steps = 1e3 * own.floor, 1e3 * own.plain, own.plain / own.floor, own.constrained / own.plain
            table.add_row(str(size), *(f"{cell:.2f}" for cell in steps), f"{own.rate:,.0f}")
        Console(width=120).print(table)


if __name__ == "__main__":
    typer.run(main)
