"""Runs the tickets as programs with `run_batch`, beside the same calls sent directly."""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Annotated, Any

import typer

import guiderail as sgl
from benchmarks import tickets


@sgl.function
def _extract(s: Any, number: int) -> None:
    for message in tickets.case(number).messages:
        s += getattr(sgl, message["role"])(message["content"])
    s += sgl.assistant(sgl.gen("ticket", json_schema=tickets.schema(), temperature=0, max_tokens=128))


def main(
    url: Annotated[str, typer.Argument()] = "http://127.0.0.1:8000",
    programs: Annotated[int, typer.Option(min=1)] = 64,
    rounds: Annotated[int, typer.Option(min=1, help="The two take turns; the median counts.")] = 3,
) -> None:
    backend, client, salts = sgl.RuntimeEndpoint(url), sgl.Client(url), count(time.time_ns())

    def as_programs(salt: str) -> list[Any]:
        states = _extract.run_batch([(number,) for number in range(programs)], backend=backend, cache_salt=salt)
        return [json.loads(state["ticket"]) for state in states]

    def directly(salt: str) -> list[Any]:
        def ask(number: int) -> Any:
            fields: dict[str, Any] = {"temperature": 0, "max_tokens": 128, "cache_salt": salt}
            return client.generate(tickets.case(number).messages, tickets.schema(), **fields).value

        with ThreadPoolExecutor(programs) as pool:
            return list(pool.map(ask, range(programs)))

    directly(str(next(salts)))
    seconds: dict[str, list[float]] = {"run_batch": [], "directly": []}
    for _ in range(rounds):
        for times, run in zip(seconds.values(), (as_programs, directly), strict=True):
            start = time.perf_counter()
            run(str(next(salts)))
            times.append(time.perf_counter() - start)
    ours, theirs = (programs / statistics.median(times) for times in seconds.values())
    print(f"replies a second: run_batch {ours:.2f}, directly {theirs:.2f}; the ratio is {ours / theirs:.2f}")


if __name__ == "__main__":
    typer.run(main)
