"""Runs the command as `python -m guiderail`."""

from guiderail.cli import app

app(prog_name="guiderail")
