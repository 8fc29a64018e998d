"""Builds a tokenizer from Mistral's tekken.json, which ranks byte strings as tiktoken does, after the special tokens.

Transformers needs mistral-common, which holds NumPy back, to read the older of these files and to give any a template.
"""

import json
from base64 import b64decode
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from guiderail_shared.tokens.vocabulary import byte_alphabet

_BOS, _EOS = "<s>", "</s>"
# The first files do not name their special tokens.
_UNNAMED = """
    <unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG]
    <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]
"""
_VERSIONS = {"v3": 3, "v7": 7, "v11": 11, "v13": 13}  # Those that tekken.jinja can write.


def read_tekken(path: Path, chat_template: Any) -> PreTrainedTokenizerFast:
    """Load the tokenizer. With no `chat_template`, it gets the format that the file's version stands for."""
    file = json.loads(path.read_bytes())
    if not chat_template and (version := _VERSIONS.get(file["config"].get("version"))):
        template = Path(__file__).with_suffix(".jinja").read_text("utf-8")
        chat_template = f"{{% set version = {version} %}}{template}"
    tokens = {"bos_token": _BOS, "eos_token": _EOS}
    return PreTrainedTokenizerFast(tokenizer_object=_backend(file), chat_template=chat_template, **tokens)


def _backend(file: dict[str, Any]) -> Tokenizer:
    config, letters = file["config"], {byte[0]: letter for letter, byte in byte_alphabet().items()}
    names = {one["rank"]: one["token_str"] for one in file.get("special_tokens") or ()}
    names = names or dict(enumerate(_UNNAMED.split()))
    specials = [names.get(rank, f"<SPECIAL_{rank}>") for rank in range(config["default_num_special_tokens"])]
    ranked = file["vocab"][: config["default_vocab_size"] - len(specials)]
    pieces = [b64decode(one["token_bytes"]).decode("latin-1").translate(letters) for one in ranked]
    ids = {piece: token for token, piece in enumerate([*specials, *pieces])}
    # Any two pieces may be joined into a third, and the third's rank says how early.
    known, splits = set(pieces), ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in known and right in known]

    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([words, as_bytes]), decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(f"{_BOS} $A", special_tokens=[(_BOS, ids[_BOS])])
    tokenizer.add_special_tokens(specials)
    return tokenizer
