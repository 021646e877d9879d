"""What happens once, before any worker starts: checks, and storing the operator's model files."""

import ssl

import rnncell
from rnnserve.models.capacity import check_room, check_servable
from rnnserve.stores import open_store
from rnnserve.stores.base import CellRecord, Store
from rnnserve.support.problems import Problem
from rnnserve.support.settings import Settings


async def prepare(
    settings: Settings, cells: dict[str, rnncell.Cell], *, replace: bool = False
) -> list[str]:
    """Returns what the operator should be told."""
    # Fail here, in one line, on what every worker would fail on.
    smallest = rnncell.Descriptor(kind="rnn", input_size=1, hidden_size=1)
    rnncell.Cell(smallest, settings.threads, settings.device)
    _check_certificate(settings)
    async with open_store(settings) as store:
        return [
            f"{await _install(store, settings, name, cell, replace)}; "
            f"its x is ({', '.join(cell.layout('x', 0, 0).axes)})"
            for name, cell in cells.items()
        ]


def _check_certificate(settings: Settings) -> None:
    if settings.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
        except OSError as error:
            detail = "ssl_certfile and ssl_keyfile must be a certificate and its unencrypted key"
            raise Problem("invalid_file", f"{detail}, in PEM: {error}") from None


async def _install(
    store: Store, settings: Settings, name: str, cell: rnncell.Cell, replace: bool
) -> str:
    check_servable(cell.descriptor, settings)
    earlier = None if replace else await store.read_cell(name)
    if earlier and earlier.version not in (None, earlier.file_version, cell.version):
        if earlier.file_version == cell.version:  # a restart, with the same file as before
            return (
                f"serving {name!r} with the weights uploaded since; --replace restores the file's"
            )
        raise Problem(
            "cell_exists",
            f"{name!r} has uploaded weights that differ from the file's: pass --replace to "
            "discard them, or --name to serve the file beside them",
        )
    record = CellRecord(name, cell.descriptor.model_dump_json(), cell.version, cell.version)
    check_room(record, await store.list_cells(), [], settings)
    await store.replace_cell(record, cell.to_bytes())
    return f"serving {name!r} at /v1/cells/{name}"
