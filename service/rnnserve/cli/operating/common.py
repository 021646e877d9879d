"""What these commands share."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from rnnserve.cli.common import fail

if TYPE_CHECKING:
    from rnnserve.client import Client

ModelName = Annotated[str, typer.Argument(help="The model's name.")]


def full_version(client: Client, name: str, start: str | None) -> str | None:
    """The stored version that begins so. People need not type all 32 digits."""
    if start is None:
        return None
    stored = client.cell(name)["versions"]
    matches = [version for version in stored if version.startswith(start.lower())]
    if not start or not matches:
        fail(f"{name!r} has no stored version {start!r}: `rnnserve versions {name}` lists them")
    if len(matches) > 1:
        fail(f"{start!r} begins several versions: {', '.join(matches)}")
    return matches[0]


def time_text(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
