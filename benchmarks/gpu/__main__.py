"""Runs the parity tests on a card, times its kernels, and then loads a server that has a stand-in checkpoint."""

import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from rich.console import Console
from rich.table import Table

from benchmarks.gpu import kernels, products
from benchmarks.gpu.activity import CardActivity
from benchmarks.gpu.core import Recipe, train
from benchmarks.gpu.kernels import Batch
from benchmarks.gpu.load import CLIENTS, MODEL, Load, run_prompts, run_tickets
from benchmarks.gpu.stand_in import write_stand_in
from benchmarks.gpu.tokenizer import make_tokenizer
from benchmarks.processes import Program, answers, free_port
from benchmarks.reference import Variant
from benchmarks.shapes import SHAPES, config_of

_ROOT = Path(__file__).parents[2]
_SAMPLED = ("temperature", 0.7), ("top_p", 0.9)


class Scale(NamedTuple):
    """How much is measured."""

    core: Recipe
    concurrencies: Sequence[int]
    seconds: float  # Of each load.
    prompts: Sequence[int]  # Their lengths.
    batches: Sequence[Batch]  # For attention.
    sampled_rows: Sequence[int]
    api_servers: int
    multiplied_rows: Sequence[int]
    mixture: products.Mixture


_FULL = Scale(
    Recipe(layers=4, heads=6, head=64, steps=2500, batch=64),
    (1, 32, 256),
    4,
    (2048, 8192, 32_000),
    [Batch(1, 2048, context) for context in (2048, 8192, 32_768)]
    + [Batch(32, 1, 2048), Batch(32, 8, 2048), Batch(64, 4, 4296, 4096), Batch(256, 4, 380, 300)],
    (1, 256, 1024),
    4,
    (1, 32, 256, 2048),
    products.Mixture(2048, 768, 128, 8),  # Qwen3-30B-A3B.
)
_TINY = Scale(
    Recipe(2, 2, 16, 20, 2),
    (1, 4),
    1,
    (200, 600),
    [Batch(1, 32, 100), Batch(4, 2, 60, 40)],
    (1, 4),
    1,
    (1, 4),
    products.Mixture(32, 16, 4, 2),
)


def main(
    shape: Annotated[list[str] | None, typer.Option(help=f"Of {', '.join(SHAPES)}.", show_default="1B, 8B")] = None,
    concurrency: Annotated[
        list[int] | None, typer.Option("--concurrency", "--batch", min=1, help="Repeatable.", show_default="1, 32, 256")
    ] = None,
    tests: Annotated[bool, typer.Option(help="Run the parity tests first.")] = True,
    flags: Annotated[list[str] | None, typer.Argument(help="For `guiderail serve`, after `--`.")] = None,
) -> None:
    names, began = shape or ["1B", "8B"], time.monotonic()
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    if not set(names) <= set(SHAPES) or ("tiny" in names and len(names) > 1):
        raise typer.BadParameter("--shape is 1B or 8B or both, or tiny alone")
    if device.type == "cpu" and names != ["tiny"]:
        raise typer.BadParameter("there is no GPU; only --shape tiny runs without one")
    scale = _TINY if names == ["tiny"] else _FULL
    scale = scale._replace(concurrencies=concurrency or scale.concurrencies)

    with ThreadPoolExecutor(1) as background:  # Neither the tests nor the training is timed, so they share the card.
        tested = background.submit(_parity_tests) if tests else None
        tokenizer, learned = make_tokenizer(config_of(names[0]).vocab_size)
        core = train(scale.core, tokenizer, learned, device)
    if tested and tested.result():
        raise typer.Exit(1)
    _time_kernels(names[-1], scale, device)
    card = f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None
    with ProcessPoolExecutor(CLIENTS, multiprocessing.get_context("spawn")) as clients, CardActivity(card) as activity:
        for name in names:
            with _served(name, core, tokenizer, ["--api-server-count", str(scale.api_servers), *(flags or [])]) as url:
                _time_tickets(name, scale, url, clients, activity)
                _time_prompts(name, scale, url)
    print(f"It took {time.monotonic() - began:.0f} s in all.")


def _parity_tests() -> int:
    """Run the tests of the Triton kernels, in several processes since most of their time goes to compiling."""
    files = sorted(_ROOT.glob("tests/decode_service/*/test_triton_*.py"))
    options = "-q", "-m", "not slow", "--numprocesses", "auto", "--maxprocesses", "8"
    return subprocess.run([sys.executable, "-m", "pytest", *options, *files], cwd=_ROOT).returncode


def _time_kernels(name: str, scale: Scale, device: torch.device) -> None:
    config, own = config_of(name), kernels.kernels_for(device)
    rows = []
    for batch in scale.batches:
        ours, theirs = kernels.attention_seconds(own, config, batch), kernels.cudnn_seconds(own, config, batch)
        rows.append([*batch, f"{1e6 * ours:,.0f}", f"{1e6 * theirs:,.0f}", f"{ours / theirs:.2f}"])
    peer = "cuDNN" if device.type == "cuda" else "dense"
    _show(f"{name}: one layer's attention with {own.name}", [*Batch._fields, "µs", f"{peer} µs", f"to {peer}"], rows)
    rows = []
    for count in scale.sampled_rows:
        times = (kernels.sampling_seconds(own, config.vocab_size, count, one) for one in kernels.SAMPLERS.values())
        rows.append([count, *(f"{1e6 * seconds:,.0f}" for seconds in times)])
    _show(f"µs to sample {config.vocab_size:,} logits", ["rows", *kernels.SAMPLERS], rows)
    for title, seconds_of in (
        (f"{name}: µs for a layer's four products", partial(products.dense_seconds, own, config)),
        (f"µs for a layer of {scale.mixture.experts} experts", partial(products.expert_seconds, own, scale.mixture)),
    ):
        rows = [
            [one, *(f"{1e6 * seconds:,.0f}" for seconds in seconds_of(one, scale.multiplied_rows))]
            for one in products.FORMATS
        ]
        _show(title, ["weights, at rows:", *map(str, scale.multiplied_rows)], rows)


@contextmanager
def _served(name: str, core: Any, tokenizer: Any, flags: Sequence[str]) -> Iterator[str]:
    """Write a stand-in, serve it on loopback, and yield its URL. The checkpoint is deleted afterwards."""
    with tempfile.TemporaryDirectory(prefix="guiderail-gpu-") as temporary:
        folder, port = Path(temporary), free_port()
        write_stand_in(folder / MODEL, config_of(name), core, tokenizer)
        torch.cuda.empty_cache()
        command = [sys.executable, "-m", "guiderail", "serve", folder / MODEL, "--served-model-name", MODEL]
        command += [
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
            "--registry-port",
            str(free_port()),
            "--data-dir",
            folder,
        ]
        with Program([*command, *flags], folder / "log", {"HF_HUB_OFFLINE": "1"}) as server:
            server.wait_for(lambda: answers(f"http://127.0.0.1:{port}/health"))
            print("", *re.findall(r".*(?:kernels|start-up check).*", server.log.read_text()), sep="\n", flush=True)
            yield f"http://127.0.0.1:{port}"


def _time_tickets(name: str, scale: Scale, url: str, clients: Executor, activity: CardActivity) -> None:
    most = max(scale.concurrencies)
    loads = [Load(kind, count, kind) for count in scale.concurrencies for kind in (Variant.PLAIN, Variant.SCHEMA)]
    loads += [Load("schema, top-p", most, fields=_SAMPLED), Load("new schemas", most, Variant.NEW_SCHEMAS)]
    run_tickets(clients, url, Load("warm-up", most, Variant.MIXED), scale.seconds)
    rows = []
    for load in loads:
        own = run_tickets(clients, url, load, scale.seconds)
        rates, busy = (f"{own.requests:,.1f}", f"{own.tokens:,.0f}"), activity.between(own.start, own.end)
        rows.append([load.name, load.concurrency, *rates, f"{1e3 * own.p95:,.0f}", f"{busy:.0%}", own.invalid])
    columns = "load", "concurrency", "requests/s", "tokens/s", "P95 ms", "card busy", "invalid"
    _show(f"{name}: tickets over HTTP", columns, rows)


def _time_prompts(name: str, scale: Scale, url: str) -> None:
    size, total = config_of(name).vocab_size, 2 * max(scale.prompts)
    run_prompts(url, min(scale.prompts), 2, size)
    rows = [[length, f"{run_prompts(url, length, total // length, size):,.0f}"] for length in scale.prompts]
    _show(f"{name}: prompts over HTTP", ["length", "prompt tokens/s"], rows)


def _show(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*columns, box=None)
    for row in rows:
        table.add_row(*("-" if str(cell).startswith("nan") else str(cell) for cell in row))
    Console(width=120).print(f"\n{title}", table, highlight=False)


if __name__ == "__main__":
    typer.run(main)
