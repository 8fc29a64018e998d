"""Reads MaskBench, a file of real schemas with valid and invalid instances, and the tokenizer that it is run with."""

import json
import lzma
from collections.abc import Iterator
from importlib import resources
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from guiderail_shared import Vocabulary


class Case(NamedTuple):
    name: str
    schema: Any
    instances: list[tuple[bool, str]]  # Whether each is valid, and its text.


def cases(path: Path, every: int = 1) -> Iterator[Case]:
    """Read the corpus: an xz file with `{"id", "schema", "tests": [{"valid", "data"}]}` on each line."""
    with lzma.open(path) as lines:
        for case in map(json.loads, islice(lines, 0, None, every)):
            texts = [(test["valid"], json.dumps(test["data"], ensure_ascii=False)) for test in case["tests"]]
            yield Case(case["id"], case["schema"], texts)


class Llama3:
    """The tokenizer in Meta's `llama-models` package."""

    def __init__(self) -> None:
        from llama_models.llama3.tokenizer import Tokenizer

        self.encoding = Tokenizer(Path(str(resources.files("llama_models") / "llama3" / "tokenizer.model"))).model
        special = {self.encoding.encode_single_token(name) for name in self.encoding.special_tokens_set}
        ids = range(self.encoding.n_vocab)
        self.end: int = self.encoding.encode_single_token("<|eot_id|>")
        self.tokens = [b"" if token in special else self.encoding.decode_single_token_bytes(token) for token in ids]
        self.vocabulary = Vocabulary(self.tokens, [self.end])

    def encode(self, text: str) -> list[int]:
        return [*self.encoding.encode_ordinary(text), self.end]
