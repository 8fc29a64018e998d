"""The `guiderail` command. A service is imported only by the command that runs it, so `--help` is instant."""

import typer

from guiderail.commands import batch, bench, check, generate, schema, services
from guiderail.commands.arguments import ServiceCommand
from guiderail.commands.evaluation.command import evaluate

app = typer.Typer(
    help="An LLM server whose replies fit a schema.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_with_model = app.command(cls=ServiceCommand, options_metavar="[MODEL] [OPTIONS]", rich_help_panel="Services")
_with_model(services.serve)
app.command(rich_help_panel="Services")(services.compiler)
_with_model(services.decode)
for _daily in (check.check, generate.generate, batch.batch, bench.bench):
    app.command()(_daily)
app.command("eval")(evaluate)
app.add_typer(schema.app, name="schema")
