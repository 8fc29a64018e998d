"""Words the findings as sentences and tables, which the terminal and the page both show."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.table import Column
from rich.table import Table as RichTable

from guiderail.commands.common import console, escape_controls, say
from guiderail.commands.evaluation.findings import BASELINE, CANDIDATE
from guiderail.http import Json

_COUNTS = ("wrong", "missed", "invented", "failed", "closed", "overruled")
_SETTINGS = {"grammar": "grammar", "model": "model", "url": "server", "prompt": "prompt", "system": "system"}
_USAGE = {
    "prompt_tokens_per_row": "prompt tokens a row",
    "completion_tokens_per_row": "reply tokens a row",
    "rows_per_second": "rows a second",
    "tokens_per_second": "reply tokens a second",
}
_WIDEST_VALUE = 100  # Characters of a user's text, in the terminal.


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]


def print_findings(findings: Json) -> None:
    output = console()

    def printable(text: str) -> str:  # A pipe on Windows takes few of the characters that a reply may hold.
        return escape_controls(text).encode(output.encoding, "backslashreplace").decode(output.encoding)

    if not output.is_terminal:  # A CI log has no width, and is easier to search if no cell is folded.
        output.width = 240
    for table in filter(lambda one: one.rows, tables_of(findings).values()):
        shown = RichTable(*(Column(name, overflow="fold") for name in table.headings), box=None, pad_edge=False)
        for row in table.rows:
            shown.add_row(*(printable(_shortened(cell)) for cell in row))
        say(table.title, "bold")
        output.print(shown, "", soft_wrap=False, sep="\n")
    for note in findings["notes"]:
        say(printable(note))
    say(printable(conclusion(findings)), "bold" if findings["outcome"] == "pass" else "bold red")


def conclusion(findings: Json) -> str:
    """Say in a sentence or two what the exit status stands for."""
    whole, sentences = findings["whole_row"], []

    def those(verdict: str) -> str:
        return ", ".join(name for name, one in named_summaries(findings) if one.get("verdict") == verdict)

    for verdict, opening in (("worse", "Worse than"), ("dropped", "Dropped from"), ("better", "Better than")):
        if names := those(verdict):
            sentences.append(f"{opening} the baseline: {names}.")
    if BASELINE not in whole:
        sentences.append(f"{whole[CANDIDATE]['right']} of {whole[CANDIDATE]['rows']} rows are right in every field.")
    elif findings["undecided_fields"]:
        names = ", ".join(map(_name, findings["undecided_fields"]))
        sentences.append(f"Lower than the baseline, in too few rows to tell that from noise: {names}.")
    elif not sentences:
        low, high = whole["difference"]["interval"]
        sentences.append(
            f"No difference beyond noise in {findings['rows']} rows. "
            f"For whole rows, the true difference may be from {100 * low:+.1f} to {100 * high:+.1f} points."
        )
    if findings["low_fields"]:
        sentences.append(f"Below --min-accuracy: {', '.join(map(_name, findings['low_fields']))}.")
    if lines := {one["line"] for one in findings["errors"]}:
        sentences.append(f"Rows that failed or were left out: {len(lines)}.")
    return " ".join(sentences)


def named_summaries(findings: Json) -> list[tuple[str, Json]]:
    """List each field's summary under its name, and the whole row's if there are several."""
    fields = [(_name(one["field"]), one) for one in findings["fields"]]
    return fields + [("whole row", findings["whole_row"])] * (len(fields) > 1)


def tables_of(findings: Json) -> dict[str, Table]:
    return {
        "versions": _versions(findings),
        "worst": _worst(findings),
        "mistakes": _mistakes(findings),
        "thresholds": _thresholds(findings),
        "accuracy": _accuracy(findings),  # In a terminal, what comes last is seen first.
    }


def _accuracy(findings: Json) -> Table:
    roles, rows = list(findings["versions"]), []
    for name, one in named_summaries(findings):
        row = [name, str((one.get(CANDIDATE) or one[BASELINE])["rows"])]
        row += [_with_interval(one[role]) if role in one else "" for role in roles]
        if change := one.get("difference"):
            p_value = change["adjusted_p_value"]
            row += [_with_interval(change, "+"), f"{p_value:.3f}" if p_value >= 0.001 else "<0.001", one["verdict"]]
        elif "verdict" in one:
            row += ["", "", one["verdict"]]
        rows.append(row)
    headings = [*roles, "difference", "p", "verdict"] if BASELINE in roles else ["right"]
    return Table("Accuracy in percent, with 95% intervals", ["field", "rows", *headings], rows)


def _mistakes(findings: Json) -> Table:
    roles = list(findings["versions"])

    def cell(summary: Json, count: str) -> str:
        return " -> ".join(dict.fromkeys(str(summary[role][count]) for role in roles if role in summary))

    rows = [[name, *(cell(one, count) for count in _COUNTS)] for name, one in named_summaries(findings)]
    title = "Rows by what went wrong" + ", from the baseline to the candidate" * (len(roles) > 1)
    return Table(title, ["field", *_COUNTS], rows)


def _thresholds(findings: Json) -> Table:
    def cells(cut: Json | None) -> list[str]:
        if not cut:
            return ["none", ""]
        return [f"{cut['threshold']:.15g}", f"{cut['coverage']:.0%} ({cut['right']} of {cut['kept']} right)"]

    rows = [
        [name, str(found["answers"]), *cells(found["observed"]), *cells(found["assured"])]
        for name, one in named_summaries(findings)
        if (found := one.get(CANDIDATE, {}).get("confidence"))
    ]
    title = f"Confidence thresholds for a precision of {100 * findings['precision']:g}%"
    return Table(title, ["field", "answers", "observed", "keeps", "assured", "keeps"], rows)


def _versions(findings: Json) -> Table:
    versions = findings["versions"].values()
    rows = [[name, *(str(one[key] or "") for one in versions)] for key, name in _SETTINGS.items()]
    rows.append(["--field", *(" ".join(one["assignments"]) for one in versions)])
    rows += [[name, *(f"{one[key]:.1f}" for one in versions)] for key, name in _USAGE.items()]
    headings = list(findings["versions"]) if len(versions) > 1 else [""]
    return Table("Settings, tokens and speed", ["", *headings], [row for row in rows if any(row[1:])])


def _worst(findings: Json) -> Table:
    roles = list(findings["versions"])
    rows = [
        [str(row["line"]) * (not index), _name(one["field"]), shown(one["expected"]), *_answers(one, roles)]
        for row in findings["worst_rows"]
        for index, one in enumerate(row["fields"])
    ]
    return Table("Worst rows", ["line", "field", "expected", *(roles if BASELINE in roles else ["given"])], rows)


def _answers(field: Json, roles: list[str]) -> Iterator[str]:
    return (" ".join(filter(None, answer_of(field[role]))) if role in field else "" for role in roles)


def answer_of(mark: Json) -> tuple[str, str]:
    """Word a mark as its value, and remarks on it."""
    if mark["outcome"] == "failed":
        return "", "(failed)"
    remarks = [f"{mark['confidence']:.2f}"] if mark["confidence"] is not None else []
    remarks += [word for word in ("closed", "overruled") if mark[f"is_{word}"]]
    return shown(mark["given"]), f"({', '.join(remarks)})" if remarks else ""


def shown(value: Any) -> str:
    return "nothing" if value is None else json.dumps(value, ensure_ascii=False)


def _name(pointer: str) -> str:
    return pointer or "the whole value"


def _with_interval(figures: Json, sign: str = "") -> str:
    """Show a share in percent. Its interval is rounded outwards, so that it never looks narrower than it is."""
    low, high = (round(100 * end, 6) for end in figures["interval"])
    return f"{100 * figures['accuracy']:{sign}.1f} [{math.floor(low):{sign}}, {math.ceil(high):{sign}}]"


def _shortened(text: str) -> str:
    text = " ".join(text.split("\n"))
    return text if len(text) <= _WIDEST_VALUE else f"{text[: _WIDEST_VALUE - 30]}...{text[-27:]}"
