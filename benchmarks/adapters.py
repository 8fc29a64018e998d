"""Measures what LoRA adapters cost a server, and trains one to see whether its gain shows through it."""

import asyncio
import json
import lzma
import random
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import peft
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.accuracy import labelled
from benchmarks.processes import Program, answers, free_port
from benchmarks.reference import Round, Traffic, Variant, run_round, summarize

_MODEL, _ADAPTERS, _RANK = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 16
_BATCH, _LEARNING_RATE = 4, 1e-3

app = typer.Typer()


class _ToAdapters(Traffic):
    def body(self, number: int) -> dict[str, Any]:
        return super().body(number) | {"model": f"adapter-{number % _ADAPTERS}"}


def _with_adapter(model: str) -> Any:
    settings = peft.LoraConfig(r=_RANK, lora_alpha=_RANK, target_modules="all-linear")
    return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), settings)


@app.command()
def throughput(model: str = _MODEL, rounds: Annotated[int, typer.Option(min=1)] = 3) -> None:
    """Send tickets to the base model, and in turn to eight adapters of every projection, 32 at once.

    The adapters' weights are random, and small enough to leave the replies much as they are.
    """
    traffics = {"base model": Traffic(Variant.SCHEMA), f"{_ADAPTERS} adapters": _ToAdapters(Variant.SCHEMA)}
    done: dict[str, list[Round]] = {name: [] for name in traffics}
    with tempfile.TemporaryDirectory(prefix="guiderail-adapters-") as folder:
        adapted, port = _with_adapter(model), free_port()
        for number in range(_ADAPTERS):
            for name, parameter in adapted.named_parameters():
                if "lora_B" in name:
                    parameter.data.normal_(std=1e-3)
            adapted.save_pretrained(f"{folder}/{number}")
        command = [sys.executable, "-m", "guiderail", "serve", model, "--data-dir", folder, "--port", port]
        command += ["--registry-port", free_port(), "--enable-lora", "--max-loras", _ADAPTERS, "--lora-modules"]
        command += [f"adapter-{number}={folder}/{number}" for number in range(_ADAPTERS)]
        with Program(command, Path(folder, "log")) as server:
            server.wait_for(lambda: answers(f"http://127.0.0.1:{port}/health"))
            for turn in range(1 + rounds):
                for name, traffic in traffics.items():
                    numbers = range(64 * turn, 64 * (turn + 1))
                    done[name].append(asyncio.run(run_round(f"http://127.0.0.1:{port}/v1", traffic, numbers, 32)))
    tokenizer = AutoTokenizer.from_pretrained(model)
    figures = {name: summarize(done[name][1:], traffic, tokenizer) for name, traffic in traffics.items()}
    for name, own in figures.items():
        share = own["rate"] / figures["base model"]["rate"]
        print(f"{name}: {own['rate']:.0f} tok/s, {share:.2f} of the base model's, accuracy {own['accuracy']:.3f}")


@app.command()
def train(data: Annotated[Path, typer.Argument(exists=True)], out: Path, model: str = _MODEL) -> None:
    """Train for one epoch on the sentences with slots that `benchmarks.accuracy --every 3` does not score."""
    torch.manual_seed(0)
    with lzma.open(data) as lines:
        fields = {row["id"]: row["fields"] for row in map(json.loads, lines) if row["task"] == "slots"}
    cases = [case for index, case in enumerate(one for one in labelled.cases(data) if one.task == "slots") if index % 3]
    random.Random(0).shuffle(cases)
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    adapted = _with_adapter(model)
    optimizer = torch.optim.AdamW([one for one in adapted.parameters() if one.requires_grad], _LEARNING_RATE)
    for count, case in enumerate(cases, 1):
        prompt = tokenizer.apply_chat_template(case.messages, add_generation_prompt=True, return_dict=False)
        reply = [*tokenizer.encode(json.dumps(fields[case.id], ensure_ascii=False)), tokenizer.eos_token_id]
        logits = adapted(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
        torch.nn.functional.cross_entropy(logits, torch.tensor(reply)).backward()
        if count % _BATCH == 0:
            optimizer.step()
            optimizer.zero_grad()
    adapted.save_pretrained(out)


if __name__ == "__main__":
    app()
