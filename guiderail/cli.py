"""The `guiderail` command. A service is imported only by the command that runs it, so `--help` is instant."""

import typer

from guiderail.commands import batch, bench, check, generate, schema, services

app = typer.Typer(
    help="An LLM server whose replies fit a schema.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (services.serve, services.compiler, services.decode):
    app.command(rich_help_panel="Services")(_command)
for _daily in (check.check, generate.generate, batch.batch, bench.bench):
    app.command()(_daily)
app.add_typer(schema.app, name="schema")
