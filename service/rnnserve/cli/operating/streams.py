"""rnnserve streams and migrate"""

from typing import Annotated

import typer

from rnnserve.cli.common import fail
from rnnserve.cli.operating.common import ModelName, full_version, time_text
from rnnserve.cli.remote import Key, Url, connected
from rnnserve.cli.text import print_table


def streams(name: ModelName, url: Url = None, key: Key = None) -> None:
    """List a model's open streams. An admin's key sees those of all keys."""
    with connected(url, key) as client:
        found = client.list_streams(name)
    rows = [
        (each["id"], each["owner"], each["seq"], each["version"], time_text(each["expires_at"]))
        for each in found
    ]
    print_table([("ID", "OWNER", "SEQ", "VERSION", "EXPIRES"), *rows])


def migrate(
    name: ModelName,
    version: Annotated[
        str | None,
        typer.Option(help="A stored version, or its first digits. The current one by default."),
    ] = None,
    stream: Annotated[str | None, typer.Option(help="One stream's id. All by default.")] = None,
    owner: Annotated[
        str | None, typer.Option(help="The key that has --stream, where several have that id.")
    ] = None,
    url: Url = None,
    key: Key = None,
) -> None:
    """Move a model's streams to another version. They keep their state and their seq."""
    if owner is not None and stream is None:
        fail("--owner needs --stream: without it, the streams of all keys would move")
    with connected(url, key) as client:
        version = full_version(client, name, version) or client.cell(name)["version"]
        if stream is None:
            count = client.migrate(name, version)
            moved = "1 stream" if count == 1 else f"{count:,} streams"
        else:
            client.resume(name, stream, owner=owner).migrate(version)
            moved = f"stream {stream!r}"
    typer.echo(f"moved {moved} to version {version}")
