"""rnnserve status"""

import typer

from rnnserve.cli.remote import Key, Url, connected
from rnnserve.cli.text import print_table


def status(url: Url = None, key: Key = None) -> None:
    """Show a running server's memory, connections, store and models. Fails if it is not ready."""
    from rich.filesize import decimal

    with connected(url, key) as client:
        server = client.status()
        cells = client.cells()
    memory = {name: decimal(server["memory"][name]) for name in ("limit", "weights", "requests")}
    store = server["store"]
    store_size = "size unknown" if store["bytes"] is None else decimal(store["bytes"])
    print_table(
        [
            (
                "server",
                f"rnnserve {server['release']}, {'ready' if server['ready'] else 'not ready'}",
            ),
            ("workers", server["workers"]),
            ("connections", server["connections"]),
            (
                "memory",
                "{weights} of weights and {requests} of requests, of {limit}".format_map(memory),
            ),
            ("store", f"{store['kind']}, {store_size}"),
        ]
    )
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
