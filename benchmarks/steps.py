"""Measures the host's processor time for one step of 256 decoding sequences, on a device that takes no time."""

import json
import pickle
import time
from dataclasses import replace
from random import Random
from typing import Annotated, NamedTuple

import numpy as np
import torch
import typer
from rich.console import Console
from rich.table import Table

from benchmarks import tickets
from benchmarks.snapshots import snapshot_of
from benchmarks.stand_in import Model, StandIn
from decode_service.config import Capacity
from decode_service.engine.messages import EngineRequest, RequestOutput, SamplingParams

_SEQUENCES, _REPLY = 256, 160
_WAVES = 3  # Of so many sequences. Only the last is timed, so grammars and habits are warm, though its texts are new.
_CAPACITY = Capacity(4_096 + _REPLY, 1_200_000, _SEQUENCES, 2_048)


class Case(NamedTuple):
    name: str
    context: int = 256
    drafts: bool = False
    is_penalized: bool = False
    is_constrained: bool = False
    is_random: bool = False  # Whether replies are random tokens, which no draft foresees, and not tickets in JSON.


_CASES = (
    Case("256 tokens of context"),
    Case("256, under a schema", is_constrained=True),
    Case("4,096", 4_096),
    Case("4,096, penalties", 4_096, is_penalized=True),
    Case("4,096, penalties, drafts with nothing to guess", 4_096, True, True, is_random=True),
    Case("4,096, penalties, drafts on tickets", 4_096, True, True),
)


def _texts(model: Model, case: Case) -> list[list[int]]:
    """Make each request's prompt, which starts with its number, and its reply."""
    random, encode, texts = Random(0), model.tokenizer.encode, []
    pieces = [encode(tickets.ticket(number).text) for number in range(500)]
    for number in range(_WAVES * _SEQUENCES):
        prompt = [number, *(token for piece in random.choices(pieces, k=case.context // 25) for token in piece)]
        reply = encode(json.dumps([tickets.ticket(random.getrandbits(30)).fields for _ in range(5)]))[:_REPLY]
        if case.is_random:
            reply = random.choices(range(99, 40_000), k=_REPLY)
        texts.append(prompt[: case.context] + reply)
    return texts


def _measure(model: Model, case: Case, texts: list[list[int]]) -> tuple[float, float]:
    """Return the mean seconds and tokens of the steps in which all sequences decode."""
    device = StandIn(_CAPACITY, len(model.vocabulary), texts, 0, 0)
    engine = model.engine(device, _CAPACITY, jumps=False, drafts=case.drafts, overlaps=True)
    sampling = SamplingParams(_REPLY, temperature=0)
    if case.is_penalized:
        sampling = replace(sampling, repetition_penalty=1.1, presence_penalty=0.1, frequency_penalty=0.1)
    schema = {"type": "array", "items": tickets.schema()}
    snapshot = snapshot_of(schema, model.vocabulary) if case.is_constrained else None
    for wave in range(_WAVES):
        numbers, steps = range(wave * _SEQUENCES, (wave + 1) * _SEQUENCES), []
        # A first round leaves the prompts in the cache, so that in the second all sequences start together.
        for own in (SamplingParams(1), sampling):
            replies: dict[int, list[int]] = {number: [] for number in numbers}
            for number in numbers:
                engine.add(EngineRequest(number, texts[number][: case.context], own, snapshot, closes=False))
            while not engine.is_idle:
                start = time.thread_time() - device.own_seconds
                output = engine.step()
                pickle.dumps(output)
                seconds, events = time.thread_time() - device.own_seconds - start, output.events
                added = [event for event in events if isinstance(event, RequestOutput)]
                if own is sampling and all(replies.values()) and output.running == _SEQUENCES:
                    steps.append((seconds, sum(len(event.tokens) for event in added)))
                for event in added:
                    replies[event.id] += (token.id for token in event.tokens)
        assert all(reply == texts[number][case.context :] for number, reply in replies.items())
    seconds, tokens = np.mean(steps, 0)
    return seconds, tokens


def main(rounds: Annotated[int, typer.Option(min=1, help="The best counts.")] = 3) -> None:
    torch.set_num_threads(1)
    model = Model()
    texts = {case: _texts(model, case) for case in _CASES}
    results = [[_measure(model, case, texts[case]) for case in _CASES] for _ in range(rounds)]
    best = list(map(min, zip(*results, strict=True)))
    table = Table("a step of 256 sequences", "µs", "ratio", "tokens", box=None)
    for case, (seconds, tokens) in zip(_CASES, best, strict=True):
        table.add_row(case.name, f"{1e6 * seconds:,.0f}", f"{seconds / best[0][0]:.2f}", f"{tokens:,.0f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    typer.run(main)
