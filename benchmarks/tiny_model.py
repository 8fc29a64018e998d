"""Saves a two-layer model with random weights and a real tokenizer. It wanders through any grammar, and is quick."""

from pathlib import Path

import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


def main(folder: Path, like: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.5}
    config = AutoConfig.from_pretrained(like, num_attention_heads=2, num_key_value_heads=1, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(like).save_pretrained(folder)


if __name__ == "__main__":
    typer.run(main)
