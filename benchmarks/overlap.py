"""Runs the engine against a stand-in device of fixed latency, to show how much of the host's work is hidden behind it.

The host does all that it would do for a card, except launch kernels. The stand-in's replies are the tickets' known
answers, so jump-forward and drafts behave as with a model that is always right.
"""

import copy
import json
import time
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
import typer
from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

from benchmarks import tickets
from benchmarks.snapshots import snapshot_of
from decode_service.batch import ForwardBatch
from decode_service.checkpoint.dimensions import ModelDimensions
from decode_service.config import Capacity
from decode_service.engine.engine import Engine
from decode_service.engine.messages import EngineRequest, RequestOutput, SamplingParams
from decode_service.engine.sampling import SampleResult, SamplingRow
from decode_service.engine.scheduling.overlap import OverlapPolicy
from decode_service.engine.structured.grammar import plain_encoder
from decode_service.engine.structured.mask_pool import MaskPool
from decode_service.kernels.gpu.backend import TritonKernels
from decode_service.layers.kv_pool import KVPool
from decode_service.models.staging import stage, upload
from decode_service.runner.device_executor import mask_rows
from guiderail_shared import Vocabulary
from guiderail_shared.jit import Ints

_SLOTS, _CONTEXT, _ROWS = 200_000, 600, 2048
_FREE_ROWS = 200  # About what a large card computes in the time that it takes to read the weights.


class StandIn:
    """A device of fixed latency. It knows a request by its token at the position `tag`, and follows its script."""

    def __init__(self, latency: float, scripts: Ints, tag: int, masks: MaskPool) -> None:
        self.masks, self.busy = masks, 0.0
        self._latency, self._scripts, self._tag = latency, scripts, tag
        self._pool = KVPool(
            ModelDimensions(1, 0, 0, 32, 8, 128, 0, (None,)), TritonKernels(torch.device("cpu"), torch.bfloat16)
        )
        self._buffer, self._stored = torch.zeros(1 << 20, dtype=torch.int32), np.zeros(_SLOTS, np.int32)
        self._free_at = 0.0

    def launch(self, batch: ForwardBatch) -> "_Pass":
        stage(batch, self._pool, self._buffer)
        self._free_at, self.busy = max(self._free_at, time.perf_counter()) + self._latency, self.busy + self._latency
        self._stored[batch.slots] = batch.tokens
        requests = self._stored[batch.context[batch.starts[batch.wanted] + self._tag]]
        return _Pass(self, self._scripts[requests, batch.positions[batch.wanted] + 1].tolist(), self._free_at)

    def sample(self, specs: list[SamplingRow]) -> None:
        rows = mask_rows(self.masks, specs)
        upload([rows, np.array([spec.settings for spec in specs], np.float32)], self._buffer.device, self._buffer)
        self._free_at = max(self._free_at, time.perf_counter())


class _Pass:
    def __init__(self, device: StandIn, tokens: list[int], done_at: float) -> None:
        self._device, self._tokens, self._done_at = device, tokens, done_at

    def sample(self, specs: Sequence[SamplingRow | None]) -> None:
        self._device.sample([spec for spec in specs if spec])

    def wait(self) -> None:
        while time.perf_counter() < self._done_at:  # As CUDA does. A sleep would overshoot.
            pass

    def result(self, row: int) -> SampleResult:
        return SampleResult(self._tokens[row], wish=self._tokens[row])


def _traffic(tokenizer: Any, count: int) -> tuple[list[list[int]], list[list[int]], int]:
    """Prompts, their replies, and the position after the shared prefix, where each prompt has its own number."""
    cases = [tickets.case(number) for number in range(count)]
    tag = len(tokenizer.apply_chat_template(cases[0].messages[:-1]).input_ids)
    prompts = [tokenizer.apply_chat_template(case.messages, add_generation_prompt=True).input_ids for case in cases]
    replies = [tokenizer.encode(json.dumps(case.fields)) for case in cases]
    return [[*prompt[:tag], number, *prompt[tag:]] for number, prompt in enumerate(prompts)], replies, tag


def _run(engine: Engine, requests: list[EngineRequest], concurrency: int) -> tuple[dict[int, list[int]], int, int]:
    """The replies, the steps, and how many of those were overlapped."""
    replies: dict[int, list[int]] = {request.id: [] for request in requests}
    waiting, steps, overlapped = requests[::-1], 0, 0
    for _ in range(concurrency):
        engine.add(waiting.pop())
    while not engine.is_idle:
        report = engine.step()
        steps, overlapped = steps + report.counts.get("steps", 0), overlapped + report.counts.get("overlapped_steps", 0)
        for event in report.events:
            assert isinstance(event, RequestOutput), event
            replies[event.id] += (token.id for token in event.tokens)
            if event.finish and waiting:
                engine.add(waiting.pop())
    return replies, steps, overlapped


def main(
    latency: Annotated[float, typer.Option(help="Of a step on the stand-in, in milliseconds.")] = 6,
    concurrency: Annotated[int, typer.Option(min=1, max=256)] = 32,
    rounds: Annotated[int, typer.Option(min=1, help="The best counts.")] = 3,
) -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    vocabulary, encode = Vocabulary.from_tokenizer(tokenizer), plain_encoder(copy.deepcopy(tokenizer.backend_tokenizer))
    prompts, answers, tag = _traffic(tokenizer, 12 * concurrency)
    scripts = np.full((len(prompts), _CONTEXT), tokenizer.eos_token_id, np.int32)
    for script, prompt, answer in zip(scripts, prompts, answers, strict=True):
        script[: len(prompt) + len(answer)] = prompt + answer
    sampling = SamplingParams(128, temperature=0, stop_tokens=vocabulary.stop_tokens)
    schema, capacity = snapshot_of(tickets.schema(), vocabulary), Capacity(_CONTEXT, _SLOTS, 256, _ROWS)
    table = Table("traffic", "overlap", "steps overlapped", "ms a step", "device busy", "tok/s", box=None)
    for name, snapshot, skips in (
        ("plain", None, False),
        ("schema, masks only", schema, False),
        ("schema, with jumps and drafts", schema, True),
    ):
        requests = [
            EngineRequest(n, prompt, sampling, snapshot, closes=bool(snapshot)) for n, prompt in enumerate(prompts)
        ]
        best: dict[bool, tuple[float, int, int, float]] = {}
        for overlaps in (False, True) * rounds:
            device = StandIn(latency / 1e3, scripts, tag, MaskPool(len(vocabulary), _ROWS))
            options: dict[str, Any] = {"encode": encode, "free_rows": _FREE_ROWS} if skips else {}
            engine = Engine(device, vocabulary, capacity, overlap=OverlapPolicy() if overlaps else None, **options)
            start = time.perf_counter()
            replies, steps, overlapped = _run(engine, requests, concurrency)
            run = time.perf_counter() - start, steps, overlapped, device.busy
            assert all(replies[number][: len(answer)] == answer for number, answer in enumerate(answers))
            best[overlaps] = min(best.get(overlaps, run), run)
        for overlaps, (seconds, steps, overlapped, busy) in best.items():
            rate = sum(map(len, answers)) / seconds
            cells = f"{overlapped / steps:.0%}", f"{1e3 * seconds / steps:.2f}", f"{busy / seconds:.0%}", f"{rate:,.0f}"
            table.add_row(name, "on" if overlaps else "off", *cells)
    Console(width=120).print(table)


if __name__ == "__main__":
    typer.run(main)
