"""What commands share: how a model file is named and read, and how a command fails."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from rnnserve.cli.text import printable

ModelFiles = Annotated[
    list[Path],
    typer.Argument(help="An ONNX, Keras, PyTorch, safetensors or npz file; several with --join."),
]
JoinFlag = Annotated[
    bool,
    typer.Option(
        "--join", envvar="RNNSERVE_JOIN", help="Make one graph of the files, each feeding the next."
    ),
]
Prefix = Annotated[
    str | None,
    typer.Option(envvar="RNNSERVE_PREFIX", help="The part to take, where a file holds several."),
]
DescriptorFile = Annotated[
    Path | None,
    typer.Option(
        envvar="RNNSERVE_DESCRIPTOR",
        help="A JSON file that says what the model file cannot, or a shipped name, as gtcrn.",
    ),
]
DType = Annotated[
    str | None,
    typer.Option(envvar="RNNSERVE_DTYPE", help="float32, bfloat16, float16, int16 or int8."),
]
GraphFlag = Annotated[
    bool,
    typer.Option(
        "--graph", envvar="RNNSERVE_GRAPH", help="Take it as a graph, even a cell's file."
    ),
]


class _Echo(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        typer.echo(record.getMessage(), err=True)


def show_waits() -> None:
    """Print the engine's line on compiling, so that the first run does not seem to hang."""
    log = logging.getLogger("rnncell.compiling")
    log.setLevel(logging.INFO)
    log.handlers = [_Echo()]


def fail(message: str) -> NoReturn:
    typer.echo(f"error: {printable(message)}", err=True)
    raise typer.Exit(1)


@contextmanager
def failing_on(*kinds: type[Exception]) -> Iterator[None]:
    """These errors, and those of the system, end the command with their message."""
    try:
        yield
    except kinds as error:
        fail(str(error))
    except OSError as error:
        if error.filename is None:  # such as a closed pipe, which typer deals with
            raise
        fail(f"{error.filename}: {error.strerror}")
    except MemoryError:
        fail("there is too little memory for this")


def cell_name(file: Path, name: str | None) -> str:
    from rnnserve.wire.requests import NAME_PATTERN

    name = name or file.stem
    if not re.fullmatch(NAME_PATTERN, name):
        fail(f"{name!r} cannot name a cell: pass a --name that matches {NAME_PATTERN}")
    return name
