"""The command line, with a file per job. A command imports the engine only when it runs."""

from typing import Annotated

import typer

from rnnserve.cli.bench import bench
from rnnserve.cli.common import show_waits
from rnnserve.cli.convert import convert
from rnnserve.cli.inspect import inspect
from rnnserve.cli.operating.models import delete, rollback, versions
from rnnserve.cli.operating.status import status
from rnnserve.cli.operating.streams import migrate, streams
from rnnserve.cli.remote import list_cells, push
from rnnserve.cli.run.command import run
from rnnserve.cli.serve import serve
from rnnserve.wire.release import release

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_release(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"rnnserve {release()}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_release, is_eager=True, help="Show the release."),
    ] = False,
) -> None:
    """Serve recurrent networks (RNN, LSTM, GRU) over HTTP."""
    show_waits()


for command in serve, run, inspect, convert, bench, push:
    app.command()(command)
app.command("list")(list_cells)
for operation in status, versions, rollback, streams, migrate, delete:
    app.command(rich_help_panel="Looking after a server")(operation)
