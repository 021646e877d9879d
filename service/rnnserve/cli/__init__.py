"""The command line, with a file per job. A command imports the engine only when it runs."""

import typer

from rnnserve.cli.bench import bench
from rnnserve.cli.convert import convert
from rnnserve.cli.inspect import inspect
from rnnserve.cli.remote import list_cells, push
from rnnserve.cli.serve import serve

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Serve recurrent networks (RNN, LSTM, GRU) over HTTP."""


for command in serve, inspect, convert, bench, push:
    app.command()(command)
app.command("list")(list_cells)
