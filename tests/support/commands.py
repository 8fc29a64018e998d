"""Runs the `guiderail` command inside the test's process."""

import json
from pathlib import Path

from typer.testing import CliRunner

from guiderail.cli import app


def run(*arguments, status=0, **options):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


def as_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def written(name, text):
    Path(name).write_text(text)
    return name
