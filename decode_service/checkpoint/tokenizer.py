"""Loads a tokenizer from any of the files that checkpoints bring, and checks that it spells a text rightly."""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from decode_service.checkpoint.tekken import read_tekken
from guiderail_shared.runtime.errors import StartupError
from guiderail_shared.tokens.vocabulary import Vocabulary

_FILES = ("tokenizer.json", "tekken.json", "tokenizer.model", "vocab.json")
_CONFIG = "tokenizer_config.json"
_PROBE = "two words"


def tokenizer_file(folder: Path) -> str:
    """Return the name of the file that the tokenizer will be read from."""
    found = next((name for name in _FILES if (folder / name).exists()), None)
    if found is None:  # Transformers would make up a tokenizer that has no words.
        raise StartupError(f"{folder} has none of {', '.join(_FILES)}; --tokenizer names another place")
    return found


def load_tokenizer(folder: Path) -> Any:
    if (found := tokenizer_file(folder)) == "tekken.json":
        return read_tekken(folder / found, _own_template(folder))
    if found == "tokenizer.model":
        # The class that the files name would order the merges by id and not by score, and split runs of spaces wrongly.
        adds_first = _settings(folder / _CONFIG).get("add_bos_token", True)
        return PreTrainedTokenizerFast.from_pretrained(folder, add_bos_token=adds_first)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    tokenizer.chat_template = tokenizer.chat_template or _own_template(folder)  # A multimodal model may keep it apart.
    return tokenizer


def check_round_trip(tokenizer: Any, vocabulary: Vocabulary) -> None:
    """Check that a text's tokens spell that text again.

    Transformers builds a tokenizer by the class that its files name, and a wrong name can lose the spaces.
    """
    spelled = b"".join(vocabulary.tokens[token] for token in tokenizer.encode(_PROBE, add_special_tokens=False))
    if spelled.lstrip() != _PROBE.encode():
        raise ValueError(f"as a {type(tokenizer).__name__}, it turns '{_PROBE}' into '{spelled.decode('latin-1')}'")


def use_chat_template(tokenizer: Any, template: str) -> None:
    """Replace the tokenizer's chat template, and check it on a message."""
    tokenizer.chat_template = template
    try:
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": _PROBE}], tokenize=False)
    except (TemplateError, TypeError, ValueError) as error:
        line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
        raise StartupError(f"--chat-template{line}: {error}") from None
    if _PROBE not in prompt:
        raise StartupError("--chat-template is no Jinja template that shows a user's message")


def _own_template(folder: Path) -> Any:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8")
    return (_settings(folder / _CONFIG) | _settings(folder / "chat_template.json")).get("chat_template")


def _settings(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
