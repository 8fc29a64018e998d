"""Measures `/v1/decisions`: its accuracy beside a constrained `choice`, and its speed on many questions at once."""

import json
import lzma
import secrets
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import typer

from benchmarks.confidence import auroc
from guiderail.client import URL
from guiderail.http import Http, Json

app = typer.Typer(add_completion=False)

_ASKED = "Which intent does the customer's message have?"
_TOPICS = ("a refund", "a lamp", "a delay", "a fire", "a password", "a price", "a pet", "travel", "food", "music")
_SENTENCE = "On day {} I wrote to you again about the lamp, which came late and has not worked since. "


def _timed(ask: Callable[[Any], Any], items: Sequence[Any], concurrency: int) -> tuple[list[Any], float]:
    with ThreadPoolExecutor(concurrency) as pool:
        start = time.perf_counter()
        return list(pool.map(ask, items)), time.perf_counter() - start


@app.command()
def labels(path: Path, url: str = URL, every: int = 1, concurrency: int = 8) -> None:
    """Label the `label` rows of the file that docs/accuracy.md describes, in both ways."""
    with lzma.open(path) as lines:
        rows = [row for row in map(json.loads, lines) if row["task"] == "label"]
    names, http, rows = sorted({row["label"] for row in rows}), Http(None, 3600), rows[::every]
    question = {"type": "choice", "instructions": _ASKED, "choices": [{"value": name} for name in names]}
    listed = "\n".join([f"{_ASKED} Reply with one of these:", *(f"- {name}" for name in names)])

    def decide(row: Json) -> tuple[str, float]:
        body = {"input": row["text"], "questions": [question]}
        (answer,) = http.call("POST", f"{url}/v1/decisions", json=body)["answers"]
        return answer["choice"], answer["confidence"]

    def constrain(messages: list[Json]) -> tuple[str, float]:
        body = {"messages": messages, "temperature": 0, "structured_outputs": {"choice": names}}
        return http.call("POST", f"{url}/v1/chat/completions", json=body)["choices"][0]["message"]["content"], 0

    ways: dict[str, Callable[[Json], tuple[str, float]]] = {
        "decisions": decide,
        "choice, labels in the system message": lambda row: constrain(
            [{"role": "system", "content": listed}, {"role": "user", "content": row["text"]}]
        ),
        "choice, labels in the user's message": lambda row: constrain(
            [{"role": "user", "content": f"{listed}\n\nInput:\n{row['text']}"}]
        ),
    }
    for name, ask in ways.items():
        ask(rows[0])
        answers, seconds = _timed(ask, rows, concurrency)
        right = [label == row["label"] for (label, _), row in zip(answers, rows, strict=True)]
        ranked = f", AUROC {auroc([score for _, score in answers], right):.3f}" if ask is decide else ""
        print(f"{name}: {statistics.fmean(right):.1%} of {len(rows)} right, {len(rows) / seconds:.2f} a second{ranked}")


@app.command()
def questions(url: str = URL, rounds: int = 3) -> None:
    """Ask ten questions of one text of 500 tokens: in one request, and in ten at once that share no cache."""
    http, text = Http(None, 3600), ""
    while http.call("POST", f"{url}/tokenize", json={"prompt": text})["count"] < 500:
        text += _SENTENCE.format(len(text) % 97)
    asked = [{"type": "predicate", "instructions": f"Is the text about {topic}?"} for topic in _TOPICS]

    def ask(some: list[Json]) -> list[float]:
        body = {"input": text, "questions": some, "prompt_cache_key": secrets.token_hex()}
        return [one["probability"] for one in http.call("POST", f"{url}/v1/decisions", json=body)["answers"]]

    for _ in range(rounds):
        ((together,), once), (apart, tenfold) = _timed(ask, [asked], 1), _timed(ask, [[one] for one in asked], 10)
        gap = max(abs(one - other) for one, (other,) in zip(together, apart, strict=True))
        print(f"{once:.2f} s against {tenfold:.2f} s: {tenfold / once:.1f}x. Probabilities differ by {gap:.4f} at most")


if __name__ == "__main__":
    app()
