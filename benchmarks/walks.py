"""Walks random masks through every schema of MaskBench, and fails on an invalid result or a dead end.

python -m benchmarks.walks maskbench-open.jsonl.xz
"""

import sys
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice, product
from pathlib import Path
from random import Random
from typing import Annotated, Any

import numpy as np
import typer

from benchmarks.judge import verdict
from benchmarks.maskbench import cases
from compiler_service import GrammarError, compile_grammar
from guiderail_shared import Matcher, Snapshot, Vocabulary

OPTIONS: list[dict[str, Any]] = [
    {"whitespace": whitespace, "key_order": key_order, "extra_keys": extra_keys}
    for whitespace, key_order, extra_keys in product(
        ("flexible", "spaced", "compact"), ("declared", "any", "auto"), ("allow", "auto", "declared")
    )
]

_SPANNING = (b'":', b'",', b'"}', b'"]', b'""', b'{"', b',"', b', "', b"},", b"]}", b"0,", b'a":0,"a"', b"null", b"\\u")
_VOCABULARY = Vocabulary([*(bytes([byte]) for byte in range(256)), *_SPANNING, b""], [256 + len(_SPANNING)])
_CLOSERS = (*_VOCABULARY.stop_tokens, *b'}]",:')  # The most final first.
_VISIBLE = range(0x21, 0x7F)
_STEPS = 3_000
_FAILURES = ("invalid", "dead end")


class DeadEndError(AssertionError):
    """A mask allowed nothing."""


def walk(snapshot: Snapshot, random: Random, steps: int = _STEPS) -> str | None:
    """The text of one walk, or None if it ran too long. The further it gets, the more it tries to close."""
    matcher, text = Matcher(snapshot, _VOCABULARY), b""
    patience = random.choice((10, 100, 400))
    for step in range(steps):
        is_allowed = np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")
        tokens = is_allowed.nonzero()[0].tolist()
        if not tokens:
            raise DeadEndError(f"nothing may follow {text!r}")
        if random.random() < min(0.15 + step / patience, 0.8):
            tokens = [token for token in _CLOSERS if is_allowed[token]][:1] or tokens
        elif random.random() < 0.8:  # Otherwise an unanchored pattern would hardly ever be met.
            tokens = [token for token in _VISIBLE if is_allowed[token]] or tokens
        token = random.choice(tokens)
        matcher.accept(token)
        if token in _VOCABULARY.stop_tokens:
            return text.decode()
        text += _VOCABULARY.tokens[token]
    return None


def outcomes(schema: Any, options: dict[str, Any], random: Random, walks: int) -> Iterator[tuple[str, str]]:
    """How each walk ended, with the details if it was not well."""
    try:
        snapshot = compile_grammar(schema, **options)
    except GrammarError as error:
        yield "refused", str(error)
        return
    for _ in range(walks):
        try:
            text = walk(snapshot, random)
        except DeadEndError as error:
            yield "dead end", str(error)
        else:
            yield ("unfinished", "") if text is None else verdict(schema, text)


def main(
    corpus: Path,
    walks: Annotated[int, typer.Option(help="For each schema.")] = 4,
    every: Annotated[int, typer.Option(min=1, help="Take one schema in so many.")] = 1,
    seed: int = 0,
) -> None:
    counts: Counter[str] = Counter()
    rotation = islice(cycle(OPTIONS), seed % len(OPTIONS), None)
    for case, options in zip(cases(corpus, every), rotation, strict=False):
        counts["schemas"] += 1
        for outcome, details in outcomes(case.schema, options, Random(f"{seed} {case.name}"), walks):
            counts[outcome] += 1
            if details:
                print(f"{outcome}: {case.name} {' '.join(options.values())}: {details[:400]!a}", flush=True)
    print(", ".join(f"{outcome} {counts[outcome]:,}" for outcome in dict.fromkeys((*counts, *_FAILURES))))
    sys.exit(any(counts[outcome] for outcome in _FAILURES))


if __name__ == "__main__":
    typer.run(main)
