"""What commands share: how a model file is named and read, and how a command fails."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

if TYPE_CHECKING:
    import rnncell

Prefix = Annotated[
    str | None,
    typer.Option(envvar="RNNSERVE_PREFIX", help="The part to take, where a file holds several."),
]
DescriptorFile = Annotated[
    Path | None,
    typer.Option(
        envvar="RNNSERVE_DESCRIPTOR",
        exists=True,
        dir_okay=False,
        help="A JSON file that says what the model file cannot.",
    ),
]
DType = Annotated[
    str | None,
    typer.Option(envvar="RNNSERVE_DTYPE", help="float32, bfloat16, float16 or int8."),
]


def fail(message: str) -> NoReturn:
    typer.echo(f"error: {message}", err=True)
    raise typer.Exit(1)


def load(
    file: Path, prefix: str | None, descriptor: Path | None, dtype: str | None
) -> "rnncell.Cell":
    import rnncell

    try:
        return rnncell.load(file, prefix=prefix, descriptor=descriptor, dtype=dtype)
    except (rnncell.Error, OSError) as error:
        fail(f"{file}: {error}")
