"""Sums up the marks of one or two versions, as the object that `--json` prints and the tables and the page show."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args
from urllib.parse import urlsplit

from guiderail.commands.common import CommandError
from guiderail.commands.evaluation import statistics
from guiderail.commands.evaluation.cautions import cautions
from guiderail.commands.evaluation.labels import Case, Labels
from guiderail.commands.evaluation.runs import Run, Version
from guiderail.commands.evaluation.scoring import Mark, Outcome, mark_fields, value_at
from guiderail.commands.evaluation.shapes import FieldPath
from guiderail.commands.evaluation.thresholds import assured_cut, cuts_of, fewest_to_assure, observed_cut
from guiderail.commands.fields import least_confidence, pointer_of
from guiderail.commands.results import Result
from guiderail.http import ApiError, Json

BASELINE, CANDIDATE = ROLES = "baseline", "candidate"
_CURVE_POINTS = 100


class Criteria(NamedTuple):
    """How replies are judged, and how much of the result is shown."""

    is_exact: bool
    alpha: float
    precision: float
    min_accuracy: float | None
    worst: int


class _Row(NamedTuple):
    """A case, with its result and its marks by the role of the version."""

    case: Case
    results: dict[str, Result]
    marks: dict[str, dict[FieldPath, Mark]]


def findings_of(labels: Labels, versions: Sequence[Version], runs: Sequence[Run], criteria: Criteria) -> Json:
    """Score the runs and compare them. Raises `CommandError` if a version has no reply to score."""
    for version, run in zip(versions, runs, strict=True):
        if all(result.error for result in run.results):
            raise CommandError(f"every request of the {version.role} failed: {run.results[0].error}")
    rows, left_out = _marked_rows(labels, versions, runs, criteria.is_exact)
    shared = {path for path in labels.fields if all(version.shape.has(path) for version in versions)}
    if not shared:
        raise CommandError("the two versions have no labelled field in common")
    whole = _summary([_whole_marks(row, shared) for row in rows], criteria.precision)
    fields = [
        {"field": pointer_of(path), **summary}
        for path in labels.fields
        if (summary := _summary([_field_marks(row, path) for row in rows], criteria.precision))
    ]
    if not whole:
        raise CommandError("no row that got a reply labels a field of both versions")
    tests = _judge(fields, whole, len(versions) > 1, criteria.alpha)
    floor = criteria.min_accuracy or 0
    findings = {
        "rows": len(rows),
        "alpha": criteria.alpha,
        "precision": criteria.precision,
        "min_accuracy": criteria.min_accuracy,
        "versions": {one.role: _usage(one, run) for one, run in zip(versions, runs, strict=True)},
        "fields": fields,
        "whole_row": whole,
        "lost_fields": [one["field"] for one in fields if one.get("verdict") in ("worse", "dropped")],
        "undecided_fields": _undecided(fields, whole, tests, criteria.alpha),
        "low_fields": [one["field"] for one in fields if CANDIDATE in one and one[CANDIDATE]["accuracy"] < floor],
        "worst_rows": _worst(rows, criteria.worst),
        "errors": [{"line": line, "version": None, "error": error} for line, error in sorted(left_out.items())]
        + [
            {"line": row.case.line, "version": role, "error": result.error}
            for row in rows
            for role, result in row.results.items()
            if result.error
        ],
    }
    is_loss = findings["lost_fields"] or findings["low_fields"] or whole.get("verdict") == "worse"
    outcome = "loss" if is_loss else "error" if findings["errors"] or findings["undecided_fields"] else "pass"
    return {
        "outcome": outcome,
        **findings,
        "notes": [*labels.notes, *cautions(labels, versions), *_notes(whole, tests, criteria)],
    }


def _marked_rows(
    labels: Labels, versions: Sequence[Version], runs: Sequence[Run], is_exact: bool
) -> tuple[list[_Row], dict[int, str]]:
    """Mark every reply. A refused request is wrong, but a server's fault says nothing of a version and is left out."""
    rows, left_out = [], dict(labels.left_out)
    for index, case in enumerate(labels.cases):
        results = {version.role: run.results[index] for version, run in zip(versions, runs, strict=True)}
        if faults := [one for one in results.values() if isinstance(one.reply, ApiError) and one.reply.status == 500]:
            left_out[case.line] = f"the server failed: {faults[0].error}"
            continue
        marks = {
            one.role: mark_fields(case.expected, results[one.role], case.fields, one.shape, is_exact)
            for one in versions
        }
        rows.append(_Row(case, results, marks))
    return rows, left_out


def _field_marks(row: _Row, path: FieldPath) -> dict[str, Mark]:
    return {role: marks[path] for role, marks in row.marks.items() if path in marks}


def _whole_marks(row: _Row, shared: set[FieldPath]) -> dict[str, Mark]:
    """Mark a row as a whole, by the fields that both versions have. Its confidence is the one that `batch` goes by."""
    if not (paths := shared.intersection(row.case.fields)):
        return {}
    marks = {}
    for role, result in row.results.items():
        outcome: Outcome = "right" if all(row.marks[role][path].is_right for path in paths) else "wrong"
        notes = least_confidence(result.confidence), result.status == "closed", bool(result.overruled_fields)
        marks[role] = Mark("failed" if result.error else outcome, None, *notes)
    return marks


def _summary(marks: Sequence[dict[str, Mark]], precision: float) -> Json:
    """Sum up one field from its marks in each row, by role."""
    by_role = {role: own for role in ROLES if (own := [one[role] for one in marks if role in one])}
    summary = {role: _figures(own, precision) for role, own in by_role.items()}
    if len(by_role) > 1:
        changes = Counter(new.is_right - old.is_right for old, new in zip(*by_role.values(), strict=True))
        gained, lost, count = changes[1], changes[-1], changes.total()
        summary["difference"] = {
            "accuracy": (gained - lost) / count,
            "interval": statistics.difference_interval(gained, lost, count),
            "gained": gained,
            "lost": lost,
            "p_value": statistics.mcnemar(gained, lost),
        }
    return summary


def _figures(marks: Sequence[Mark], precision: float) -> Json:
    outcomes = Counter(mark.outcome for mark in marks)
    return {
        "rows": len(marks),
        "accuracy": outcomes["right"] / len(marks),
        "interval": statistics.share_interval(outcomes["right"], len(marks)),
        **{outcome: outcomes[outcome] for outcome in get_args(Outcome)},
        "closed": sum(mark.is_closed for mark in marks),
        "overruled": sum(mark.is_overruled for mark in marks),
        "confidence": _thresholds(marks, precision),
    }


def _thresholds(marks: Sequence[Mark], precision: float) -> Json | None:
    if not (cuts := cuts_of((mark.confidence, mark.is_right) for mark in marks if mark.confidence is not None)):
        return None
    observed, assured = observed_cut(cuts, precision), assured_cut(cuts, precision)
    curve = cuts[::-1][:: len(cuts) // _CURVE_POINTS + 1][::-1]
    return {
        "answers": cuts[-1].kept,
        "observed": observed and observed._asdict(),
        "assured": assured and assured._asdict(),
        "curve": [[cut.threshold, round(cut.coverage, 4), round(cut.precision, 4)] for cut in curve],
    }


def _judge(fields: list[Json], whole: Json, has_baseline: bool, alpha: float) -> int:
    """Give each field and the whole row a verdict, and return how many tests that took."""
    if not has_baseline:
        return 0
    paired = [one for one in fields if "difference" in one]
    tested = [*paired, whole] if len(paired) > 1 else paired  # With one field, the whole row is the same test.
    for one, p_value in zip(tested, statistics.holm([one["difference"]["p_value"] for one in tested]), strict=True):
        one["difference"]["adjusted_p_value"] = p_value
        one["verdict"] = "noise" if p_value > alpha else "better" if one["difference"]["accuracy"] > 0 else "worse"
    whole |= {name: tested[-1][name] for name in ("difference", "verdict")}
    for one in fields:
        one.setdefault("verdict", "new" if CANDIDATE in one else "dropped")
    return len(tested)


def _undecided(fields: list[Json], whole: Json, tests: int, alpha: float) -> list[str]:
    """List the fields that fell, if the rows are so few that even the loss of all of them would count as noise."""
    if not _are_too_few(whole, tests, alpha):
        return []
    return [one["field"] for one in fields if "difference" in one and one["difference"]["accuracy"] < 0]


def _are_too_few(whole: Json, tests: int, alpha: float) -> bool:
    return bool(tests) and whole[CANDIDATE]["rows"] < statistics.fewest_changes(tests, alpha)


def _usage(version: Version, run: Run) -> Json:
    """Describe a version, with its tokens and speed."""
    settings, replies = version.settings, [one.reply for one in run.results if isinstance(one.reply, dict)]
    prompt, completion = (
        sum((reply.get("usage") or {}).get(name) or 0 for reply in replies)
        for name in ("prompt_tokens", "completion_tokens")
    )
    address = urlsplit(settings.url)
    return {
        "grammar": settings.registry or str(settings.schema),
        "model": replies[0].get("model"),
        "url": address._replace(netloc=address.netloc.rpartition("@")[2]).geturl(),  # A report is passed around.
        "prompt": settings.template,
        "system": settings.system,
        "assignments": list(settings.assignments),
        "failed": sum(bool(result.error) for result in run.results),
        "prompt_tokens_per_row": prompt / len(replies),
        "completion_tokens_per_row": completion / len(replies),
        "seconds": run.seconds,
        "rows_per_second": len(replies) / run.seconds,
        "tokens_per_second": completion / run.seconds,
    }


def _worst(rows: Sequence[_Row], count: int) -> list[Json]:
    """List the candidate's worst rows: by what only the baseline got right, by wrong fields, and then the surest."""

    def wrong(row: _Row) -> dict[FieldPath, Mark]:
        return {path: mark for path, mark in row.marks[CANDIDATE].items() if not mark.is_right}

    def badness(row: _Row) -> tuple[int, int, float]:
        marks, before = wrong(row), row.marks.get(BASELINE, {})
        lost = sum(path in before and before[path].is_right for path in marks)
        return lost, len(marks), max(mark.confidence or 0 for mark in marks.values())

    return [
        {
            "line": row.case.line,
            "prompt": _last_message(row.case),
            "fields": [
                {
                    "field": pointer_of(path),
                    "expected": value_at(row.case.expected, path),
                    **{role: mark._asdict() for role, mark in _field_marks(row, path).items()},
                }
                for path in wrong(row)
            ],
        }
        for row in sorted(filter(wrong, rows), key=badness, reverse=True)[:count]
    ]


def _last_message(case: Case) -> Any:
    """Return what the candidate was asked, without the instructions and examples that a conversation starts with."""
    match prompt := case.rows[-1].prompt:
        case [*_, {"content": content}]:
            return content
    return prompt


def _notes(whole: Json, tests: int, criteria: Criteria) -> Iterator[str]:
    """Yield what so few rows, or this server, cannot show."""
    if _are_too_few(whole, tests, criteria.alpha):
        fewest = statistics.fewest_changes(tests, criteria.alpha)
        yield f"These rows are too few to show any difference: that takes at least {fewest}."
    if not (confidence := whole[CANDIDATE]["confidence"]):
        yield "The server gave no field_confidence, so there are no thresholds."
    elif not confidence["assured"]:
        wanted, fewest = f"{100 * criteria.precision:g}%", fewest_to_assure(criteria.precision)
        reason = f": that takes at least {fewest} rows, and more if any is wrong" * (confidence["answers"] < fewest)
        yield f"No threshold assures a precision of {wanted} for whole rows{reason}. An observed one is a guess."
