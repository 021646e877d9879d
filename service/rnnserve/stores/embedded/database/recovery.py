"""Makes the file of streams fit to be opened: creates it, repairs it, or migrates an older one.

All three build a new file from what can be read of the old ones, and then put it in place. So a
crash on the way loses nothing. Nobody else may have the file open meanwhile.
"""

import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import batched
from pathlib import Path

import lmdb
from lmdb.verify import VerifyError, verify

from rnncell.model.weights.files import flush
from rnnserve.stores import format_1
from rnnserve.stores.addresses import UNKNOWN_HOLDER, address_of
from rnnserve.stores.embedded.database import tables
from rnnserve.stores.embedded.database.pages import Damaged, Pages
from rnnserve.stores.embedded.database.stream_folder import StreamFolder
from rnnserve.stores.embedded.database.tables import IndexEntry, Tables, Txn
from rnnserve.stores.embedded.folders import Presence, locked
from rnnserve.stores.records import Record
from rnnserve.wire.problems import Problem

log = logging.getLogger(__name__)


_CHECK_HOLDS = 60  # seconds. The command opens the file, and then its workers do.
_ITEMS_PER_TRANSACTION = 1000


def make_fit(folder: StreamFolder, map_size: int) -> None:
    if not folder.was_used():
        _rebuild(folder, map_size, [])
    elif fault := _fault_in(folder):
        log.error("repairing %s, which is damaged: %s", folder.data, fault)
        _rebuild(folder, map_size, [(folder, _copy)])
    flush(folder.data)  # a server may have been killed before it did

    earlier = StreamFolder(folder.path.with_name("streams-v1"))
    if earlier.path.exists():
        _migrate(earlier, folder, map_size)


def _fault_in(folder: StreamFolder) -> str | None:
    """What would make LMDB fail or crash. Checksums find damage to a record when it is read."""
    if not folder.data.exists():
        return "it is missing"
    with suppress(FileNotFoundError):
        checked = folder.checked.stat().st_mtime
        if folder.data.stat().st_ctime < checked and time.time() < checked + _CHECK_HOLDS:
            return None
    try:
        faults = verify(str(folder.data))  # type: ignore[no-untyped-call]
        if faults:
            return str(faults[0])
        with folder.data.open("rb") as file:
            pages = Pages(file)
            if pages.has_wrong_commit_number:
                return "a commit has the wrong number"
            if not all(map(pages.sizes_add_up, tables.TABLE_NAMES)):
                return "an entry has the wrong size"
    except VerifyError as error:
        return str(error)
    except Damaged:
        return "it no longer says where its streams are"
    with suppress(OSError):  # the disk may be full
        folder.checked.touch()
    return None


def _migrate(earlier: StreamFolder, folder: StreamFolder, map_size: int) -> None:
    with locked(earlier.path), closing(Presence(earlier.users)) as presence:
        if not presence.is_alone():
            detail = f"a server of an earlier release uses {folder.path.parent}: stop it first"
            raise Problem("store_unavailable", detail)
        if earlier.missed_flushes():
            _record_loss(folder, "the machine stopped before the streams were on its disk")
        else:
            log.info("moving the streams in %s to %s", earlier.path, folder.path)
            # There are streams in both if the earlier release ran again after an upgrade.
            _rebuild(folder, map_size, [(folder, _copy), (earlier, _copy_format_1)])
        if earlier.lost.exists():
            earlier.lost.replace(folder.lost)
        # At one stroke, or a crash could leave a part that passes for a damaged file.
        remains = folder.path / "migrated"
        shutil.rmtree(remains, ignore_errors=True)
        earlier.path.replace(remains)
        flush(folder.path.parent)
        shutil.rmtree(remains)


def _record_loss(folder: StreamFolder, cause: str) -> None:
    log.error("streams are lost, since %s; cells are not affected", cause)
    folder.lost.touch()
    flush(folder.path)


# Copies the streams of one file. Returns whether it could name all that are lost.
Copy = Callable[[Pages, Tables], bool]


def _rebuild(folder: StreamFolder, map_size: int, sources: list[tuple[StreamFolder, Copy]]) -> None:
    with _replacing(folder.data, map_size) as target:
        for source, copy in sources:
            try:
                with source.data.open("rb") as file:
                    all_are_named = copy(Pages(file), target)
            except FileNotFoundError, Damaged:
                all_are_named = False
            if not all_are_named:
                _record_loss(folder, f"{source.data} is damaged")


@contextmanager
def _replacing(path: Path, map_size: int) -> Iterator[Tables]:
    temporary = path.with_name("new.mdb")
    temporary.unlink(missing_ok=True)
    try:
        with lmdb.open(
            str(temporary),
            map_size=map_size,
            subdir=False,
            sync=False,
            lock=False,
            mode=0o600,
            max_dbs=len(tables.TABLE_NAMES),
            lib_version=0,  # whose pages `Pages` reads
        ) as env:
            yield Tables(env)
        flush(temporary)
        temporary.replace(path)
        flush(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def _copy(pages: Pages, target: Tables) -> bool:
    streams = pages.table(tables.STREAMS)
    accounted_for = 0
    for txn, (key, value) in _in_transactions(target, streams.items):
        if stored := tables.stored_header(key, value):
            record = Record(stored.header, tables.stored_pieces(value))
            target.add(txn, key, record, stored.generation)  # so that its steps still count
            accounted_for += 1

    now = time.time()
    for txn, (key, value) in _in_transactions(target, pages.table(tables.INDEX).items):
        entry = IndexEntry.unpack(value)
        if not _is_key(key) or txn.get(key) is not None:
            continue
        if entry.status == tables.LIVE:
            target.remove_damaged(txn, key, now)
            accounted_for += 1
        else:
            target.remove_and_remember(txn, key, entry.status, entry.time)
    return accounted_for == streams.size


def _copy_format_1(pages: Pages, target: Tables) -> bool:
    """Its `streams` holds records without checksums, and `expired` the times to forget them at."""
    for txn, (key, until) in _in_transactions(target, pages.table(b"expired").items):
        if _is_key(key) and len(until) == tables.TIME.size:
            unowned = address_of(key.decode(), UNKNOWN_HOLDER).encode()
            target.remove_and_remember(txn, unowned, tables.EXPIRED, *tables.TIME.unpack(until))

    streams = pages.table(b"streams")
    copied = 0
    for txn, (key, data) in _in_transactions(target, streams.items):
        if not _is_key(key):
            continue
        cell, id = tables.split_key(key)
        if stream := format_1.migrated(id, data):
            address, record = stream
            target.add(txn, tables.key_of(cell, address), record)
            copied += 1
    return copied == streams.size


def _is_key(data: bytes) -> bool:
    return b"/" in data and data.isascii() and len(data) <= tables.LONGEST_KEY


def _in_transactions[Item](target: Tables, items: Iterator[Item]) -> Iterator[tuple[Txn, Item]]:
    for some in batched(items, _ITEMS_PER_TRANSACTION, strict=False):
        with target.writing() as txn:
            for item in some:
                yield txn, item
