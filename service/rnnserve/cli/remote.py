"""rnnserve push and rnnserve list, and how a command reaches a server."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from rnnserve.cli.common import (
    DescriptorFile,
    DType,
    GraphFlag,
    JoinFlag,
    ModelFiles,
    Prefix,
    cell_name,
    failing_on,
)
from rnnserve.cli.convert import saved_bytes
from rnnserve.cli.models import NamedModel
from rnnserve.cli.text import axes_note, print_table, printable, shape_text, summary

if TYPE_CHECKING:
    from rnnserve.client import Client
    from rnnserve.client.transports.base import Progress
    from rnnserve.wire.replies import CellInfo

Url = Annotated[
    str | None, typer.Option(envvar="RNNSERVE_URL", help="http://127.0.0.1:8000 by default.")
]
Key = Annotated[str | None, typer.Option(envvar="RNNSERVE_KEY", help="If the server needs one.")]


def push(
    files: ModelFiles,
    name: Annotated[str | None, typer.Option(help="The file's stem by default.")] = None,
    prefix: Prefix = None,
    descriptor: DescriptorFile = None,
    dtype: DType = None,
    graph: GraphFlag = False,
    join: JoinFlag = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Create or replace a model on a running server. The file is read here."""
    import rnncell

    name = cell_name(files[0], name)
    with failing_on(rnncell.Error):
        chosen, contents = NamedModel(files, join, descriptor, prefix, dtype, graph).read()
        data = saved_bytes(chosen, contents)
    with connected(url, key) as client, _progress_bar(name) as progress:
        info = client.push(name, data, progress)
    print_warnings(info)
    typer.echo(f"pushed {name!r}: {len(data):,} bytes, version {info['version']}")
    if isinstance(chosen, rnncell.Descriptor):
        typer.echo(axes_note(chosen.activation_format))
    else:
        typer.echo(printable(f"It is a graph. Runs on: {info['runs_on']}, since {info['why']}"))


def print_warnings(info: CellInfo) -> None:
    for warning in info["warnings"]:
        typer.echo(f"warning: {printable(warning)}", err=True)


def list_cells(url: Url = None, key: Key = None) -> None:
    """List the models on a running server."""
    with connected(url, key) as client:
        cells = client.cells()
    print_table([("NAME", "MODEL", "DTYPE", "FORMAT", "VERSION"), *map(_row, cells)])


def _row(info: CellInfo) -> tuple[str, ...]:
    version = info["version"] or "no weights"
    if "runs_on" in info:
        name, main = next(iter(info["signature"]["inputs"].items()))
        model = f"graph ({info['runs_on']})"
        dtype = info["descriptor"].get("dtype", main["dtype"])
        return info["name"], model, dtype, f"{name} {shape_text(main['shape'])}", version
    fields = info["descriptor"]
    return info["name"], summary(fields), fields["dtype"], fields["activation_format"], version


@contextmanager
def connected(url: str | None, key: str | None) -> Iterator[Client]:
    from rnnserve.client import Client, Error

    # A person is waiting, and should hear at once that the server is away.
    with failing_on(Error), Client(url, key, retry_for=0) as client:
        yield client


@contextmanager
def _progress_bar(name: str) -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    columns = *progress.Progress.get_default_columns(), progress.DownloadColumn()
    console = Console(stderr=True)
    bar = progress.Progress(*columns, console=console)
    task = bar.add_task(f"sending {name}", total=None)

    def show(sent: int, size: int) -> None:
        stage = f"sending {name}" if sent < size else f"sent {name}; the server is loading it"
        bar.update(task, completed=sent, total=size, description=stage)
        bar.start()  # only now, so that a server out of reach leaves no bar behind

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
