"""Puts a stand-in in the place of the model, the sampling kernel and the card's clock, inside an engine's process.

Everything else is the engine's own way to a GPU: its device executor, staging, masks, overlap, drafts and jumps, and
the Triton kernels' attention metadata. A pass takes the time that a card would, asleep.
"""

import json
import time
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.host import script


class _Names(NamedTuple):
    """What a checkout calls the parts that are replaced."""

    model_module: str
    model: str
    forward: str
    compute_logits: str
    attention_metadata: str
    hardware_module: str


# By the module that the engine's process runs.
_NAMES = {
    "decode_service.processes.rank": _Names(
        "models.llama", "LlamaModel", "forward", "compute_logits", "attention_metadata", "startup.hardware"
    ),
    "decode_service.execution.process": _Names(
        "model.decoder", "Decoder", "body", "head", "plan", "execution.hardware"
    ),
}


class _Logits(Tensor):
    """Logits that claim to be on a card, so that the executor waits for them with an event."""

    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]


class _Device:
    """Follows the script. In place of hidden states and logits, a row has its place there."""

    def __init__(self, folder: Path) -> None:
        settings = json.loads((folder / "device.json").read_text())
        self.step_seconds, self.row_seconds = settings["step_seconds"], settings["row_seconds"]
        self.busy_until = 0.0
        self.starts = np.zeros(0, np.int32)  # Of the rows whose metadata was last computed.
        self._script = script.Script.load(folder / "script.npz")
        self._states = np.zeros((settings["slots"], 2), np.int64)
        self._own_seconds = np.asarray(np.memmap(folder / "own_seconds", np.float64, "r+"))

    def timed(self, work: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """Make a method of `work`, whose CPU time is added to a file, for the benchmark to leave out."""

        def method(_owner: object, *arguments: Any) -> Tensor:
            start = time.thread_time()
            result = work(*arguments)
            self._own_seconds[0] += time.thread_time() - start
            return result

        return method

    def forward(self, inputs: Any, wanted: Tensor | None) -> Tensor:
        tokens, positions, slots, metadata = inputs[:4]
        table = metadata[0] if metadata[0].ndim == 1 else metadata[-1]  # Commit 844fc8a has its tasks first.
        arrays = tokens.numpy(), positions.numpy(), slots.numpy(), table.numpy()
        places = script.advance(self._script, self._states, *arrays, self.starts)
        self.busy_until = max(self.busy_until, time.monotonic()) + self.step_seconds + len(places) * self.row_seconds
        return torch.from_numpy(places if wanted is None else places[wanted.numpy()])[:, None]

    def compute_logits(self, hidden: Tensor, *_: object) -> Tensor:
        return hidden.expand(-1, len(self._script.shorter)).as_subclass(_Logits)

    def sample(self, logits: Tensor, masks: Tensor, mask_rows: Tensor, _settings: Tensor) -> Tensor:
        rows = mask_rows.numpy().reshape(len(logits), -1)
        chosen = script.choose(self._script, logits.numpy()[:, 0].copy(), masks.numpy(), rows)
        return torch.from_numpy(chosen if mask_rows.ndim > 1 else chosen[0])  # Commit 844fc8a takes the sample alone.


def install(program: str, folder: Path) -> None:
    """Replace the parts, in a process that is about to run the module `program`. `folder` has the stand-in's files."""
    names, device = _NAMES[program], _Device(folder)

    def find(module: str, name: str) -> Any:
        return getattr(import_module(f"decode_service.{module}"), name)

    model, kernels = find(names.model_module, names.model), find("kernels.gpu.backend", "TritonKernels")
    engine = find("engine.engine", "Engine")
    attention_metadata, start_engine = getattr(kernels, names.attention_metadata), engine.__init__

    @wraps(attention_metadata)
    def noting_starts(self: object, contexts: Any, *arguments: Any, **options: Any) -> Any:
        device.starts = contexts.starts
        return attention_metadata(self, contexts, *arguments, **options)

    @wraps(start_engine)
    def with_free_rows(*arguments: Any, free_rows: float, **options: Any) -> None:
        # What start-up has timed would depend on the machine's load.
        start_engine(*arguments, free_rows=free_rows and device.step_seconds / device.row_seconds, **options)

    class Event:
        def record(self) -> None:
            self._due = device.busy_until

        def synchronize(self) -> None:
            if (seconds := self._due - time.monotonic()) > 0:
                time.sleep(seconds)

    for owner, name, replacement in (
        (model, names.forward, device.timed(device.forward)),
        (model, names.compute_logits, device.timed(device.compute_logits)),
        (kernels, "sample", device.timed(device.sample)),
        (kernels, names.attention_metadata, noting_starts),
        (engine, "__init__", with_free_rows),
        (import_module(f"decode_service.{names.hardware_module}"), "check_kernels", lambda *_: None),
        (torch.cuda, "Event", Event),
    ):
        getattr(owner, name)  # A part that has been renamed must not be left in place unnoticed.
        setattr(owner, name, replacement)
