"""Makes a tokenizer of any size that cuts tickets much as Llama 3's does, with no download."""

import json
from random import Random
from string import ascii_lowercase
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from benchmarks import tickets

END, _ROLE = "<|end|>", "<|role|>"
_TEMPLATE = (
    "{% for turn in messages %}<|role|>{{ turn.role }}\n{{ turn.content }}<|end|>{% endfor %}"
    "{{ '<|role|>assistant\n' if add_generation_prompt }}"
)
# A word with one character before it, up to three digits, a run of punctuation, or spaces.
_PIECES = r"[^\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+\n*|\s+"


def make_tokenizer(size: int) -> tuple[Any, int]:
    """Return a tokenizer, and how many of its first tokens were learned from tickets.

    The rest are made-up words, some of which run into JSON's punctuation. They give masks and logits their real size.
    """
    learner = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(_PIECES), "isolated")
    learner.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    learner.decoder = decoders.ByteLevel()
    texts = [f"{one.text}\n{json.dumps(one.fields)}" for one in map(tickets.ticket, range(500))]
    texts += [f"{turn['role']}\n{turn['content']}" for turn in tickets.case(0).messages]
    texts += [f"{number:03}" for number in range(1000)]
    options: dict[str, Any] = {"special_tokens": [END, _ROLE], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    learner.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=size - 1, show_progress=False, **options))

    state, random = json.loads(learner.to_str()), Random(0)
    ids: dict[str, int] = state["model"]["vocab"]
    learned = len(ids)
    while len(ids) < size:
        word = "".join(random.choices(ascii_lowercase, k=random.randint(2, 9)))
        ending = random.choices(["", '"', '",', '"}'], [200, 1, 1, 1])[0]
        ids.setdefault(random.choice(["", "Ġ"]) + word + ending, len(ids))  # That letter stands for a space.
    whole = Tokenizer.from_str(json.dumps(state))
    return PreTrainedTokenizerFast(tokenizer_object=whole, eos_token=END, chat_template=_TEMPLATE), learned
