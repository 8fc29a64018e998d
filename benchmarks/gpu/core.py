"""Trains a small Llama on the tickets workload, so that a stand-in's replies have a real one's length and wording."""

import json
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import tickets
from benchmarks.gpu.tokenizer import END

_UNSCORED = -100
_MOST_CASES = 30_000


class Recipe(NamedTuple):
    """The core's sizes, and how long it is trained. Each of its heads has keys and values of its own."""

    layers: int
    heads: int
    head: int
    steps: int
    batch: int


def train(recipe: Recipe, tokenizer: Any, learned: int, device: torch.device) -> Any:
    """Train a core on the first `learned` tokens and one more, which is never right and stands for all the others."""
    torch.manual_seed(0)
    hidden = recipe.heads * recipe.head
    sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_attention_heads": recipe.heads}
    config = AutoConfig.for_model(
        "llama", num_hidden_layers=recipe.layers, vocab_size=learned + 1, tie_word_embeddings=True, **sizes
    )
    model: Any = AutoModelForCausalLM.from_config(config)
    model.to(device)
    count = min(recipe.steps * recipe.batch, _MOST_CASES)
    examples, tokens, labels = (one.to(device) for one in _cases(tokenizer, count))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1.5e-3, betas=(0.9, 0.98), fused=True)
    # The rate rises over the first tenth of the steps, and then falls to nothing.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / recipe.steps, 1 - step / recipe.steps)
    )
    for chosen in torch.randint(count, (recipe.steps, recipe.batch), device=device):
        chats = torch.cat([examples.expand(recipe.batch, -1), tokens[chosen]], 1)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(chats, use_cache=False, logits_to_keep=tokens.shape[1]).logits
        functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[chosen, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model.eval().requires_grad_(False)


def _cases(tokenizer: Any, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tokens of the worked examples, those of each question with its answer, and the answers' labels."""
    examples = tokenizer.apply_chat_template(tickets.case(0).messages[:-1])["input_ids"]
    asked = [tickets.ticket(number) for number in range(count)]
    turns = [[{"role": "user", "content": one.text}] for one in asked]
    questions = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    answers = tokenizer([json.dumps(one.fields) + END for one in asked])["input_ids"]
    pairs = list(zip(questions, answers, strict=True))
    tokens = pad_sequence([torch.tensor(question + answer) for question, answer in pairs], batch_first=True)
    labels = [torch.tensor([_UNSCORED] * len(question) + answer) for question, answer in pairs]
    return torch.tensor(examples), tokens, pad_sequence(labels, batch_first=True, padding_value=_UNSCORED)
