"""Reports on a grammar without a model: its width, sample texts, and where a given text stops matching."""

import json
from collections.abc import Mapping
from itertools import groupby
from random import Random
from typing import Any

from compiler_service.analysis.samples import sample_text
from compiler_service.compile.compiler import compile_source
from compiler_service.errors import location_in, refusing_ambiguity
from compiler_service.rules.speller import END, Speller
from guiderail_shared.grammar.source import SERVED, CompileOptions, Source
from guiderail_shared.matcher.states import GrammarState

_SHOWN_BYTES = 24
_SHOWN_OPTIONS = 12
_KINDS_WITH_JSON = ("json_schema", "guidance")  # No option bears on the others.


@refusing_ambiguity()
def inspect(
    source: Source,
    style: Mapping[str, str | None],
    *,
    text: str | None = None,
    samples: int = 0,
    seed: int = 0,
    references: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Report on a grammar, sample it, and match a text. Raises `GrammarError`.

    `style` has the options that were given. For the rest, the report and the samples take the registry's defaults, and
    the text a decoder's. `references` are the texts of other schemas, by URI.
    """
    given = {name: value for name, value in style.items() if value is not None}
    options = CompileOptions.model_validate(given)
    lenient = CompileOptions.model_validate(SERVED.model_dump(exclude={"is_served"}) | given)
    documents = {uri: json.loads(other) for uri, other in (references or {}).items()}
    snapshot = compile_source(source.parsed(), source.kind, options, documents)
    speller, random = Speller(snapshot), Random(seed)
    drawn = (sample_text(speller, random, is_json=source.kind == "json_schema") for _ in range(samples))
    found = {"report": snapshot.report.as_json(), "samples": [one for one in drawn if one is not None], "match": None}
    if text is not None and lenient != options and source.kind in _KINDS_WITH_JSON:
        speller = Speller(compile_source(source.parsed(), source.kind, lenient, documents))
    return found if text is None else found | {"match": _match(speller, text)}


def _match(speller: Speller, text: str) -> dict[str, Any]:
    """Read as much of the text as the grammar allows, and say where that ends and what could come next."""
    state, offset = speller.start, 0
    while offset < len(text) and (onward := speller.read(state, text, offset)):
        state, offset = onward
    line, column = location_in(text, offset)
    matches = offset == len(text) and state.row.complete
    return {"matches": matches, "offset": offset, "line": line, "column": column, "expected": _expected(speller, state)}


def _expected(speller: Speller, state: GrammarState) -> str:
    """Describe in words what may come next in a state."""
    if forced := speller.forced(state, _SHOWN_BYTES).decode(errors="ignore"):
        return repr(forced)
    allowed = speller.allowed(state)
    characters = [token for token in allowed if token < 0x80]
    if len(characters) > 80:
        options = ["more text"]
    else:
        options = []
        for _, pairs in groupby(enumerate(characters), lambda pair: pair[1] - pair[0]):
            run = [repr(chr(token)) for _, token in pairs]
            options += [f"{run[0]} to {run[-1]}"] if len(run) > 3 else run
        options += ["a character beyond ASCII"] * any(0x80 <= token < END for token in allowed)
    options += [speller.text([token]) for token in allowed if token > END]
    options[_SHOWN_OPTIONS:] = ["others"] * (len(options) > _SHOWN_OPTIONS)
    *others, last = options + ["the end of the text"] * (END in allowed)
    return f"{', '.join(others)} or {last}" if others else last
