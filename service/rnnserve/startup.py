"""What happens once, before any worker starts: checks, and storing the operator's model files."""

import asyncio
import logging
import ssl
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext

import rnncell
from rnnserve.models.capacity import check_room, check_servable
from rnnserve.models.kinds import outline_of
from rnnserve.models.kinds.files import check_intact
from rnnserve.models.versions import history, writing
from rnnserve.models.versions.descriptions import report_release
from rnnserve.stores import embedded, open_store
from rnnserve.stores.base import Store
from rnnserve.stores.cells import CellRecord, Inventory
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem

log = logging.getLogger(__name__)

_REMEMBERED_FILES = 100  # of one model


@contextmanager
def prepared(
    settings: Settings,
    models: Mapping[str, rnncell.Model],
    file_names: Mapping[str, str] | None = None,
    *,
    replace: bool = False,
) -> Iterator[None]:
    """Serve inside this, so that a server that starts later knows of this one."""
    # Fail here, in one line, on what every worker would fail on.
    smallest = rnncell.Descriptor(kind="rnn", input_size=1, hidden_size=1)
    rnncell.Cell(smallest, settings.threads, settings.device)
    _check_certificate(settings)
    with ExitStack() as lifetime:
        is_embedded = settings.store == "embedded"
        start = embedded.starting_server(settings, lifetime) if is_embedded else nullcontext(True)
        with start as is_shared:
            asyncio.run(_install_all(settings, models, file_names or {}, replace, is_shared))
        del models  # the workers load their own
        yield


def _check_certificate(settings: Settings) -> None:
    if settings.ssl_certfile:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, password="")
        except OSError as error:
            detail = "ssl_certfile and ssl_keyfile must be a certificate and its unencrypted key"
            raise Problem("invalid_file", f"{detail}, in PEM: {error}") from None


async def _install_all(
    settings: Settings,
    models: Mapping[str, rnncell.Model],
    file_names: Mapping[str, str],
    replace: bool,
    is_shared: bool,
) -> None:
    async with open_store(settings) as store:
        # Every file is judged before any is stored, so that a refused start changes nothing.
        chosen = []
        for name, model in models.items():
            check_servable(outline_of(model), settings)
            if await _is_to_be_stored(store, name, model, replace, is_shared):
                chosen.append((name, model))
        for name, model in chosen:
            while not await _install(store, settings, name, model, file_names.get(name)):
                # Another server has changed the model, so the file is judged again.
                if not await _is_to_be_stored(store, name, model, replace, is_shared):
                    break
            x = model.signature.inputs[model.signature.main_input]
            axes = ", ".join(map(str, x.shape))
            log.info("serving %r at /v1/cells/%s; its x is (%s)", name, name, axes)


async def _is_to_be_stored(
    store: Store, name: str, model: rnncell.Model, replace: bool, is_shared: bool
) -> bool:
    stored = await _stored_cell(store, name, replace)
    if stored is None or replace or _may_become_current(model, stored, is_shared):
        return True
    log.warning(
        "serving %r as it is stored, at version %s: its file was served before, and has been "
        "replaced or rolled back since. --replace makes the file current again",
        name,
        stored.record.version,
    )
    return False


async def _stored_cell(store: Store, name: str, replace: bool) -> Inventory | None:
    try:
        return await store.read_inventory(name)
    except Problem as problem:
        if problem.code != "cell_damaged":
            raise
        if not replace:
            raise Problem("cell_damaged", f"{problem}; pass --replace to store the file") from None
        return None


def _may_become_current(model: rnncell.Model, inventory: Inventory, is_shared: bool) -> bool:
    """Without --replace. False leaves the current version in place; a new file raises instead."""
    stored = inventory.record
    if stored.version in (None, model.version):
        return True
    if any(each.rolled_back and each.version == model.version for each in inventory.history):
        return False
    is_latest_file = stored.file_versions[-1:] == (stored.version,)
    if model.version in stored.file_versions:  # an upload or a rollback outlasts a restart
        return is_latest_file and not is_shared
    is_uploaded = stored.version not in stored.file_versions
    if not is_shared and not is_uploaded:  # nobody else is affected, and nothing is lost
        return True
    if is_uploaded:
        cause = f"{stored.name!r} has uploaded weights that differ from the file's"
    else:
        cause = f"other servers share this store, and its {stored.name!r} differs from the file"
    raise Problem(
        "cell_exists",
        f"{cause}: pass --replace to serve the file in its place, or --name to serve both",
    )


async def _install(
    store: Store, settings: Settings, name: str, model: rnncell.Model, file_name: str | None
) -> bool:
    """False if the stored model changed meanwhile.

    It writes only what is missing, since a server must restart on a full disk too.
    """
    earlier = await writing.inventory_to_replace(store, name)
    version = model.version
    outline = outline_of(model)
    files = [each for each in earlier.record.file_versions if each != version]
    entry = None
    if version is not None:
        files.append(version)
        entry = history.new_entry(version, outline, store.now(), file=file_name)
    record = CellRecord(name, outline.stored, version, tuple(files[-_REMEMBERED_FILES:]))
    entries = history.after_release(earlier, entry)

    if not await _is_stored(store, record, earlier.record):
        check_room(record, await store.list_cells(), [], settings)
        saved = model.to_bytes() if version else None
        if not await writing.make_current(store, settings, earlier, record, entries, saved):
            return False
        report_release(earlier, record)
    elif earlier.record != record:
        try:
            return await store.replace_cell(record, None, entries, expected=earlier)
        except Problem as problem:
            if problem.code != "storage_full":
                raise
            log.warning("cannot note that %r now comes from a file: %s", name, problem)
    return True


async def _is_stored(store: Store, record: CellRecord, stored: CellRecord) -> bool:
    """Whether the record's version is the current one already, and is intact."""
    if record.version is None:
        return record == stored
    if record.version != stored.version:
        return False
    try:
        data = await store.read_version(record.name, record.version)
        if data is None:
            return False
        check_intact(data)
    except (Problem, rnncell.Error) as error:
        log.warning("storing %r again, since its weights cannot be read: %s", record.name, error)
        return False
    return True
