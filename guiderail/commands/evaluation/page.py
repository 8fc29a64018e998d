"""Writes the findings as one HTML file, which runs no script and loads nothing. The template escapes every value."""

from importlib import resources
from pathlib import Path

from guiderail.commands.evaluation import tables
from guiderail.http import Json


def write_page(findings: Json, source: str, path: Path) -> None:
    import jinja2  # It takes long to import.

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    summaries = tables.named_summaries(findings)
    ends = [abs(end) for _, one in summaries if "difference" in one for end in one["difference"]["interval"]]
    text = template.render(
        findings=findings,
        source=source,
        roles=list(findings["versions"]),
        conclusion=tables.conclusion(findings),
        tables=tables.tables_of(findings),
        summaries=summaries,
        reach=next(reach for reach in (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 1) if reach >= max(ends, default=0)),
        shown=tables.shown,
        answer_of=tables.answer_of,
    )
    path.write_text(text, "utf-8", "backslashreplace")
