"""A model that has a reply in mind, and a small vocabulary whose tokens span JSON's punctuation as real ones do."""

import json
import string
from dataclasses import replace
from zlib import crc32

import numpy as np

from guiderail_shared import Vocabulary
from guiderail_shared.grammar.source import SERVED
from guiderail_shared.matcher.cache import GrammarCache
from tests.support.engines import compiled, constrained

_MARKS = [
    '{"',
    '":',
    '",',
    '"}',
    '"]',
    '":"',
    '","',
    '["',
    ' "',
    ' ["',
    ' {"',
    " [",
    " {",
    "},",
    "],",
    "[]",
    "{}",
    '""',
]
_BREAKS = ["{\n", ",\n", '",\n', '"\n', "}\n", "\n  ", "\n    ", "  ", "    ", ".\n", '."', '.",', " -", "00", "25"]
_WORDS = [
    "true",
    " true",
    "false",
    " false",
    "null",
    " null",
    "name",
    "Lima",
    " street",
    " st",
    "\\'",
    "Main",
    "Based",
    " wide",
    "é",
]
TEXTS = [*(bytes([byte]) for byte in range(256)), *(text.encode() for text in _MARKS + _BREAKS + _WORDS)]
PIECES = Vocabulary([*TEXTS, b""], [END := len(TEXTS)])


def encode(text):
    return GrammarCache.of(PIECES).masks.trie.fewest_tokens(text if isinstance(text, bytes) else text.encode())


class Scripted:
    """A model whose prompt is the index of a script. Its next token leads by less than all others together."""

    def __init__(self, *scripts, lead=1):
        self.scripts, self.lead, self.passes = [script.encode() for script in scripts], lead, 0
        self._stored = np.zeros(1 << 16, np.int32)

    def __call__(self, batch):
        self._stored[batch.slots], self.passes = batch.tokens, self.passes + 1
        contexts = (batch.context[batch.starts[row] :][: batch.positions[row] + 1] for row in batch.wanted)
        rows = [self._logits(*self._stored[slots].tolist()) for slots in contexts]
        return np.array(rows, np.float32).reshape(-1, len(PIECES))

    def _logits(self, index, *tokens):
        text, script = b"".join(PIECES.tokens[token] for token in tokens), self.scripts[index]
        logits = np.random.default_rng(crc32(text)).uniform(-1, 0, len(PIECES))
        logits[list(string.whitespace.encode())] -= 1
        if script.startswith(text):
            logits[ord("0")], logits[[*encode(script[len(text) :]), END][0]] = 0.1, self.lead
        else:
            logits[[END, *b'}]"']] = self.lead + np.array([0, 0.2, 0.1, -0.1])
        return logits


def asking(number, source, kind="json_schema", *, script=None, salt="", style=None, max_tokens=900, **sampling):
    """A request under the server's defaults, for the script of this number unless another is named."""
    grammar = compiled(source, kind, PIECES, **SERVED.model_dump() | (style or {}))
    request = constrained(number, grammar, max_tokens, PIECES, **{"temperature": 0, **sampling})
    prompt = [number if script is None else script]
    return replace(request, prompt=prompt, cache_salt=salt, reports_wishes=kind == "json_schema")


def closed(**properties):
    """The schema of an object that has just these properties. A text stands for its type."""
    schemas = {name: {"type": one} if isinstance(one, str) else one for name, one in properties.items()}
    return {"type": "object", "properties": schemas, "required": list(schemas), "additionalProperties": False}


def laid_out(value, random, depth=0):
    """The JSON of a value, with whitespace of any kind in each gap."""

    def gap():
        return random.choice(["", "", " ", " ", "\n" + "  " * depth, "\r\n\t", "   "])

    if isinstance(value, dict):
        parts = [
            f"{json.dumps(key, ensure_ascii=False)}{gap()}:{gap()}{laid_out(one, random, depth + 1)}"
            for key, one in value.items()
        ]
    elif isinstance(value, list):
        parts = [laid_out(one, random, depth + 1) for one in value]
    else:
        return json.dumps(value, ensure_ascii=False)
    inside = ",".join(f"{gap()}{part}{gap()}" for part in parts) or gap()
    return f"{{{inside}}}" if isinstance(value, dict) else f"[{inside}]"
