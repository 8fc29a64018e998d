"""Measures `field_confidence`: how well it tells wrong fields from right ones, and what it costs."""

import asyncio
import json
import lzma
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import typer

from benchmarks.accuracy import labelled
from benchmarks.accuracy.cases import Case
from benchmarks.reference import WORKLOADS, Traffic, Variant, run_round
from decode_service.frontend.output.json_fields import JsonScanner
from guiderail.client import URL
from guiderail.http import Http, Json

app = typer.Typer(add_completion=False)


class _Judged(NamedTuple):
    is_right: bool
    confidence: float
    mean_logprob: float


def auroc(scores: Sequence[float], right: Sequence[bool]) -> float:
    """Return the chance that a right answer scores above a wrong one. A tie counts half."""
    values, is_right = np.array(scores), np.array(right)
    return float(np.sign(values[is_right, None] - values[~is_right]).mean() / 2 + 0.5)


def _judge(http: Http, url: str, case: Case, row: Json) -> Iterator[_Judged]:
    """Yield each slot or argument of a case's reply. One with values inside has the least of their confidences."""
    body = case.body() | {"field_confidence": True, "return_token_ids": True}
    reply = http.call("POST", f"{url}/v1/chat/completions", json=body)
    (choice,), prompt = reply["choices"], reply["prompt_token_ids"]
    calls = [one["function"] for one in choice["message"].get("tool_calls", ())]
    if case.tools and [one["name"] for one in calls] != [row["name"]]:
        return  # Another tool's arguments have no labels.
    # A chat reply has no log-probabilities for a call, so its tokens are scored again.
    options = {"return_logprob": True, "return_text_in_logprobs": True, "logprob_start_len": len(prompt) - 1}
    body = {"input_ids": prompt + choice["token_ids"], "sampling_params": {"max_new_tokens": 0}, **options}
    tokens = http.call("POST", f"{url}/generate", json=body)["meta_info"]["input_token_logprobs"][1:]
    pieces = [piece.encode() for _, _, piece in tokens]
    text, bounds = b"".join(pieces), [*pairwise(accumulate(map(len, pieces), initial=0))]
    start = text.index(b"{", text.index(b'"arguments"')) if calls else 0
    spans = {span.pointer: span for span in JsonScanner().feed(text[start:], is_last=True)}
    for name, value in json.loads(calls[0]["arguments"] if calls else choice["message"]["content"]).items():
        if (span := spans.get(f"/{name}")) and (calls or value):  # An empty slot counts as left out.
            within = f"{'/tool_calls/0' * bool(calls)}/{name}/"
            own = [score for at, score in choice["guiderail"]["confidence"].items() if f"{at}/".startswith(within)]
            inside = (end > start + span.start and begin < start + span.end for begin, end in bounds)
            logprobs = [token[0] for token, is_inside in zip(tokens, inside, strict=True) if is_inside]
            yield _Judged(labelled.is_field_right(row, name, value), min(own), statistics.fmean(logprobs))


@app.command()
def separation(path: Path, url: str = URL, first: int = 0, every: int = 1, concurrency: int = 16) -> None:
    """Give the AUROC on each task of the file that docs/accuracy.md describes, beside the mean log-probability's."""
    with lzma.open(path) as lines:
        rows = {row["id"]: row for row in map(json.loads, lines)}
    http, cases = Http(None, 3600), list(labelled.cases(path))
    for task in ("few-shot", "slots", "calls"):
        chosen = [case for case in cases if case.task == task][first::every]
        with ThreadPoolExecutor(concurrency) as pool:
            replies = pool.map(lambda case: [*_judge(http, url, case, rows[case.id])], chosen)
            right, confidences, means = zip(*(field for fields in replies for field in fields), strict=True)
        figures = f"confidence {auroc(confidences, right):.3f}, mean log-probability {auroc(means, right):.3f}"
        print(f"{task}: {len(right)} fields, {right.count(False)} wrong. AUROC: {figures}", flush=True)


@app.command()
def cost(url: str = URL, workload: str = "tickets", concurrency: int = 32, requests: int = 64, rounds: int = 3) -> None:
    """Send a reference workload with and without it, in turns, and compare the median rounds."""
    traffic, first = Traffic(Variant.SCHEMA, WORKLOADS[workload]), int(time.time()) % 100_000 * 1_000
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for turn in range(2 * rounds + 1):
        numbers, is_on = range(first + turn * requests, first + (turn + 1) * requests), turn % 2 == 0
        done = asyncio.run(
            run_round(f"{url}/v1", traffic, numbers, concurrency, json.dumps({"field_confidence": is_on}))
        )
        seconds[is_on] += [done.seconds] if turn else []
    off, on = map(statistics.median, seconds.values())
    print(
        f"it keeps {off / on:.2f} of the throughput. Seconds a round:", {k: np.round(v, 1) for k, v in seconds.items()}
    )


if __name__ == "__main__":
    app()
