"""Notices what in a labelled file makes its figures look better or worse than the versions are."""

import json
from collections.abc import Iterator, Sequence

from guiderail.commands.evaluation.columns import listed
from guiderail.commands.evaluation.labels import Case, Labels, prompted_columns
from guiderail.commands.evaluation.runs import Version
from guiderail.commands.evaluation.scoring import value_at
from guiderail.commands.evaluation.shapes import EACH, FieldPath, Shape
from guiderail.commands.fields import pointer_of

_SHORTEST_EXAMPLE = 20  # Characters. A shorter text may be in the instructions by chance.


def cautions(labels: Labels, versions: Sequence[Version]) -> Iterator[str]:
    cases, shape = labels.cases, Shape.either(version.shape for version in versions)
    prompted = list(dict.fromkeys(prompted_columns(cases[0].rows, versions)))
    for path in labels.fields:
        name = pointer_of(path) or "the reply"
        if strays := list(_strays(cases, path, shape.inside(path))):
            yield f"These are not options of {name}, so no reply can match them: {listed(strays)}."
        for column in prompted:
            if all(_is_copy(case, column, path) for case in cases):
                yield f"The prompt's column '{column}' is the answer to {name} in every row."
    if repeats := len(cases) - len({repr(case.rows[-1].prompt) for case in cases}):
        yield f"Rows that repeat another's prompt make the figures look surer than they are: {repeats} of {len(cases)}."
    instructions = "\n".join(f"{one.settings.system}\n{one.settings.template}" for one in versions)
    if quoted := [str(case.line) for case in cases if _is_quoted(case, prompted, instructions)]:
        yield f"These lines are quoted in the instructions, perhaps with their answers: {listed(quoted)}."


def _strays(cases: Sequence[Case], path: FieldPath, shape: Shape) -> Iterator[str]:
    """Yield the labels that are not among a field's options, as a typing mistake is not."""
    shape = shape.at(EACH) if "array" in shape.types else shape
    if not shape.options or shape.is_free_text:
        return
    known = [None, *shape.options, *map(json.dumps, shape.options)]
    for case in cases:
        value = value_at(case.expected, path)
        yield from (
            f"{one!r} (line {case.line})" for one in (value if isinstance(value, list) else [value]) if one not in known
        )


def _is_copy(case: Case, column: str, path: FieldPath) -> bool:
    cell, label = (
        str(one or "").strip().casefold() for one in (case.rows[0].input.get(column), value_at(case.expected, path))
    )
    return cell == label


def _is_quoted(case: Case, prompted: Sequence[str], instructions: str) -> bool:
    text = max((str(case.rows[0].input.get(name)).strip() for name in prompted), key=len)
    return len(text) >= _SHORTEST_EXAMPLE and text in instructions
