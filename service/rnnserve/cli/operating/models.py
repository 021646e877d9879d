"""rnnserve versions, rollback and delete"""

from typing import TYPE_CHECKING, Annotated

import typer

from rnnserve.cli.operating.common import ModelName, full_version, time_text
from rnnserve.cli.remote import Key, Url, connected, print_warnings
from rnnserve.cli.text import print_table

if TYPE_CHECKING:
    from rnnserve.wire.replies import VersionInfo


def versions(name: ModelName, url: Url = None, key: Key = None) -> None:
    """List a model's stored versions, with the latest first."""
    with connected(url, key) as client:
        info = client.cell(name)
    rows = [("VERSION", "CAME", "FROM", "STATE")]
    for entry in info["history"]:
        came = time_text(entry["created_at"])
        rows.append((entry["version"], came, _origin(entry), _state(entry, info["previous"])))
    listed = {entry["version"] for entry in info["history"]}
    older = [version for version in info["versions"] if version not in listed]
    rows += [(version, "unknown", "", "kept for its streams") for version in older]
    print_table(rows)


def _origin(entry: VersionInfo) -> str:
    if entry["file"]:
        return f"file {entry['file']}"
    if entry["key"]:
        return f"key {entry['key']}"
    return "" if entry["created_at"] is None else "upload"


def _state(entry: VersionInfo, previous: str | None) -> str:
    states = {
        "current": entry["current"],
        "previous": entry["version"] == previous,
        "rolled back": entry["rolled_back"],
        "has streams": entry["in_use"],
    }
    return ", ".join(state for state, holds in states.items() if holds)


def rollback(
    name: ModelName,
    version: Annotated[
        str | None,
        typer.Option(help="A stored version, or its first digits. The one before by default."),
    ] = None,
    url: Url = None,
    key: Key = None,
) -> None:
    """Make an earlier version of a model current. Open streams keep theirs."""
    with connected(url, key) as client:
        info = client.rollback(name, full_version(client, name, version))
    print_warnings(info)
    typer.echo(f"{name!r} now serves version {info['version']}")
    if any(entry["in_use"] and entry["rolled_back"] for entry in info["history"]):
        typer.echo(f"Streams are still on a later version. `rnnserve migrate {name}` moves them.")


def delete(
    name: ModelName,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    url: Url = None,
    key: Key = None,
) -> None:
    """Destroy a model with all its versions. Asks first if that would end any streams."""
    with connected(url, key) as client:
        streams = 0 if yes else client.status()["streams"].get(name, 0)
        if streams:
            question = f"{name!r} has open streams ({streams:,}), which would end. Delete it?"
            typer.confirm(f"{question} (--yes skips this question)", abort=True, err=True)
        client.delete(name)
    typer.echo(f"deleted {name!r}")
