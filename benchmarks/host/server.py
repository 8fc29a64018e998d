"""Runs a checkout's `guiderail serve` on the stand-in device, and reads what its processes have spent."""

import json
import os
import sys
import urllib.request
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.host.script import Script
from benchmarks.processes import Program, answers, free_port

_ENGINES = {"decode_service.processes.rank", "decode_service.execution.process"}  # Today's, and commit 844fc8a's.
_SLOTS, _SLOT_BYTES = 1 << 18, 2 * 8 * 128 * 2  # The pool is never written, and so takes no memory.
# Python runs this first in each of the service's processes. It would only print an exception, and go on.
_SITECUSTOMIZE = """
import os, pathlib, sys, traceback

for program in {engines!r}.intersection(sys.orig_argv):
    try:
        from benchmarks.host.stand_in import install

        install(program, pathlib.Path(__file__).parent)
    except Exception:
        traceback.print_exc()
        os._exit(1)
"""


class Timing(NamedTuple):
    """How long the stand-in takes for a pass: so much whatever its size, and so much more for each row."""

    step_seconds: float
    row_seconds: float


def save_checkpoint(folder: Path, tokenizer: Any) -> None:
    """Save a Llama of one thin layer, with the heads of an 8B model, since those decide attention's tasks."""
    sizes: dict[str, Any] = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}
    config = LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=tokenizer.eos_token_id, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


class Server(NamedTuple):
    program: Program
    url: str
    folder: Path

    def processes(self) -> dict[str, list[psutil.Process]]:
        """Sort the service's processes by their part: `api`, `engine` or `compiler`, which includes its workers."""
        parts: dict[str, list[psutil.Process]] = {"api": [], "engine": [], "compiler": []}
        for service in psutil.Process(self.program.process.pid).children():
            own = "compiler" if "compiler" in service.cmdline() else "api"
            for member in (service, *service.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    parts["engine" if _ENGINES.intersection(member.cmdline()) else own].append(member)
        return parts

    def spent(self) -> Counter[str]:
        """Return the CPU seconds of each part so far, without the stand-in's own, and the service's counters."""
        totals: Any = Counter()
        for part, members in self.processes().items():
            for member in members:
                with suppress(psutil.NoSuchProcess):
                    totals[part] += sum(member.cpu_times()[:4])  # With those of its children that have ended.
        totals["stand-in"] = float(np.fromfile(self.folder / "own_seconds")[0])
        totals["engine"] -= totals["stand-in"]
        with urllib.request.urlopen(f"{self.url}/metrics", timeout=60) as response:
            families = text_string_to_metric_families(response.read().decode())
        for sample in (sample for family in families if family.type == "counter" for sample in family.samples):
            totals[sample.labels.get("origin") or sample.name.removeprefix("guiderail_")] += sample.value
        return Counter(totals)

    def wait(self) -> None:
        self.program.wait_for(lambda: answers(f"{self.url}/health"))


@contextmanager
def serve(
    checkout: Path, model: Path, script: Script, timing: Timing, folder: Path, flags: Sequence[str]
) -> Iterator[Server]:
    """Start the service of a checkout, with its files in a new `folder`. It ends when the block is left."""
    folder.mkdir()
    script.save(folder / "script.npz")
    np.zeros(1).tofile(folder / "own_seconds")
    (folder / "device.json").write_text(json.dumps({**timing._asdict(), "slots": _SLOTS}))
    (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(engines=_ENGINES))
    (folder / "benchmarks").symlink_to(Path(__file__).parents[1])  # Ahead of the checkout's own.
    paths = folder, checkout, checkout / "shared", checkout / "migrations"
    is_nested = (checkout / "shared/guiderail_shared").exists()  # In commit 844fc8a, `shared` is itself the package.
    environment = {
        "PYTHONPATH": os.pathsep.join(map(str, paths if is_nested else paths[:2])),
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    port = free_port()
    command = [sys.executable, "-P", "-m", "guiderail", "serve", "--model", model, "--data-dir", folder / "data"]
    command += ["--port", port, "--registry-port", free_port(), "--compile-workers", 1]
    command += ["--kernels", "triton", "--dtype", "bfloat16", "--kv-cache-memory-bytes", _SLOTS * _SLOT_BYTES]
    command += ["--max-num-seqs", 256, "--max-num-batched-tokens", 2048, *flags]  # A GPU's defaults.
    with Program(command, folder / "log", environment) as program:
        yield Server(program, f"http://127.0.0.1:{port}", folder)
