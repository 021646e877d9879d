"""The command line, with a file per command. A command imports the engine only when it runs."""

import typer

from rnnserve.cli.serve import serve

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Serve recurrent networks (RNN, LSTM, GRU) over HTTP."""


app.command()(serve)
