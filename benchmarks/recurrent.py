"""Measures what the prefix cache gains on a recurrent model, for requests that share a prefix and arrive together.

The model has the layers of Qwen3.5-0.8B, with random weights and SmolLM2's tokenizer.
"""

import asyncio
import random
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.processes import Program, answers, free_port

_SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_FLAGS = {"cache": [], "no cache": ["--no-enable-prefix-caching"]}


class _Run(NamedTuple):
    seconds: float
    computed: int  # Of the prompts' tokens.
    replies: list[str]


def _save_model(folder: Path, layers: int) -> int:
    """Save the model, and return its number of tokens."""
    torch.manual_seed(0)
    tokenizer: Any = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = AutoConfig.for_model("qwen3_5_text", vocab_size=len(tokenizer), num_hidden_layers=layers, **_SIZES)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


async def _send(url: str, prompts: list[list[int]], tokens: int) -> _Run:
    async def complete(prompt: list[int]) -> Any:
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
        async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
            return await response.json()

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    ) as session:
        start = time.perf_counter()
        replies = await asyncio.gather(*map(complete, prompts))
        seconds = time.perf_counter() - start
    cached = sum(reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    return _Run(seconds, sum(map(len, prompts)) - cached, [reply["choices"][0]["text"] for reply in replies])


def main(requests: int = 100, shared: int = 300, own: int = 20, tokens: int = 16, layers: int = 24) -> None:
    """Send the same requests to a cold server with the cache, and to one without. Each has `own` tokens of its own."""
    runs = {}
    with tempfile.TemporaryDirectory(prefix="guiderail-recurrent-") as folder:
        vocabulary, choose = range(100, _save_model(Path(folder), layers)), random.Random(0).sample
        prefix = choose(vocabulary, shared)
        prompts = [[*prefix, first, *choose(vocabulary, own - 1)] for first in choose(vocabulary, requests)]
        for name, flags in _FLAGS.items():
            url = f"http://127.0.0.1:{(port := free_port())}"
            command = [sys.executable, "-m", "guiderail", "serve", folder, "--data-dir", folder, "--port", port]
            with Program([*command, "--registry-port", free_port(), *flags], Path(folder, "log")) as server:
                server.wait_for(partial(answers, f"{url}/health"))
                runs[name] = asyncio.run(_send(url, prompts, tokens))
    for name, run in runs.items():
        speed, same = (
            runs["no cache"].seconds / run.seconds,
            sum(map(str.__eq__, run.replies, runs["no cache"].replies)),
        )
        print(
            f"{name}: {run.seconds:.1f} s ({speed:.1f}x), {run.computed} prompt tokens computed, {same} replies equal"
        )


if __name__ == "__main__":
    typer.run(main)
