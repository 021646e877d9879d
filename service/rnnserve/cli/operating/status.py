"""rnnserve status"""

from typing import TYPE_CHECKING

import typer

from rnnserve.cli.remote import Key, Url, connected
from rnnserve.cli.text import print_table

if TYPE_CHECKING:
    from rnnserve.wire.replies import ServerStatus


def status(url: Url = None, key: Key = None) -> None:
    """Show a running server's memory, connections, store and models. Fails if it is not ready."""
    with connected(url, key) as client:
        server = client.status()
        cells = client.cells()
    _print_server(server)
    if cells:
        rows: list[tuple[object, ...]] = [("NAME", "VERSION", "STORED", "STREAMS")]
        for cell in cells:
            streams = server["streams"].get(cell["name"], 0)
            version = cell["version"] or "no weights"
            rows.append((cell["name"], version, len(cell["versions"]), streams))
        typer.echo()
        print_table(rows)
    if not server["ready"]:
        raise typer.Exit(1)


def _print_server(server: ServerStatus) -> None:
    from rich.filesize import decimal

    readiness = "ready" if server["ready"] else "not ready"
    memory = server["memory"]
    store = server["store"]
    store_size = "size unknown" if store["bytes"] is None else decimal(store["bytes"])
    rows = [
        ("server", f"rnnserve {server['release']}, {readiness}"),
        ("workers", server["workers"]),
        ("connections", server["connections"]),
        ("memory budget", decimal(memory["limit"])),
        ("  weights", decimal(memory["weights"])),
        ("  requests", decimal(memory["requests"])),
        ("  cached states", decimal(memory["states"])),
        ("store", f"{store['kind']}, {store_size}"),
    ]
    print_table(rows)
