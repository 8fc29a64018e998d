"""Runs the engine against a stand-in device of fixed latency, to show how much of the host's work is hidden behind it.

The stand-in's replies are the tickets' known answers, so jump-forward and drafts behave as with a model that is always
right.
"""

import json
import time
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from benchmarks import tickets
from benchmarks.snapshots import snapshot_of
from benchmarks.stand_in import Model, StandIn
from decode_service.config import Capacity
from decode_service.engine.engine import Engine
from decode_service.engine.messages import EngineRequest, RequestOutput, SamplingParams

_CAPACITY = Capacity(600, 200_000, 256, 2_048)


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
    model = Model()
    vocabulary = model.vocabulary
    prompts, answers, tag = _traffic(model.tokenizer, 12 * concurrency)
    texts = [[*prompt, *answer, model.tokenizer.eos_token_id] for prompt, answer in zip(prompts, answers, strict=True)]
    sampling = SamplingParams(128, temperature=0, stop_tokens=vocabulary.stop_tokens)
    schema = snapshot_of(tickets.schema(), vocabulary)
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
            device = StandIn(_CAPACITY, len(vocabulary), texts, tag, latency / 1e3)
            engine = model.engine(device, _CAPACITY, jumps=skips, drafts=skips, overlaps=overlaps)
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
