"""The open LMDB file of streams, and the room in it.

LMDB never overwrites a page that is in use, so even a removal needs free pages. They are kept for
it in two ways. The map is larger than `max_store_bytes`, and the file is longer than its pages in
use, by a reserve of real disk space. A transaction that adds anything must leave both so.
"""

import resource
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

import lmdb

from rnncell.model.weights.files import write_atomically
from rnnserve.stores.embedded.database import recovery
from rnnserve.stores.embedded.database.stream_folder import StreamFolder
from rnnserve.stores.embedded.database.tables import TABLE_NAMES, Tables, Txn
from rnnserve.stores.embedded.folders import Presence, locked, make_folder
from rnnserve.stores.embedded.journal.recovery import recover as recover_journal
from rnnserve.support.settings import GIB, KIB, MIB, Settings

FORMAT = 2

MAX_READERS = 4096  # at one time. A worker has one, and now and then a few more.
_BYTES_PER_READER = 64  # in LMDB's lock file

_RESERVE = 16 * MIB  # several times what the largest removal rewrites
_GROWTH = bytes(256 * KIB)  # what the file grows by at a time


class StreamFile:
    def __init__(self, env: lmdb.Environment, folder: StreamFolder, max_bytes: int) -> None:
        self.tables = Tables(env)
        self.folder = folder.path
        self._env = env
        self._folder = folder
        self._max_bytes = max_bytes
        self._page_size = env.stat()["psize"]
        self._known_length = 0  # the file never shrinks

    def keep_room(self, txn: Txn, written_bytes: int, written_records: int) -> None:
        """Raise, unless removals can still follow a transaction that has written this much."""
        in_use = self.tables.bytes_in_use(txn)
        if in_use > self._max_bytes:
            raise lmdb.MapFullError("max_store_bytes")
        # The pages that a transaction replaces are of no use to the next one, only to later ones.
        replaced = written_bytes + 2 * self._page_size * written_records
        reserve = min(_RESERVE + replaced, 2 * in_use + len(_GROWTH))
        if in_use + reserve > self._known_length:
            self._lengthen(in_use + reserve)

    def _lengthen(self, size: int) -> None:
        """With zeros, since a hole would have no disk space behind it."""
        missing = size - self._folder.data.stat().st_size
        if missing > 0:
            with self._folder.data.open("ab") as file:
                for _ in range(0, missing, len(_GROWTH)):
                    file.write(_GROWTH)
        self._known_length = size

    def has_loss(self) -> bool:
        """Whether streams were lost whose ids are lost with them."""
        return self._folder.lost.exists()

    def forget_loss_before(self, time: float) -> None:
        with suppress(FileNotFoundError):
            if self._folder.lost.stat().st_mtime < time:
                self._folder.lost.unlink()

    def forget_dead_readers(self) -> None:
        """A killed one would keep old pages from being reused."""
        self._env.reader_check()


@contextmanager
def open_streams(settings: Settings) -> Iterator[StreamFile]:
    """The first process to come makes the file and the journal fit."""
    folder = StreamFolder(settings.data_dir / f"streams-v{FORMAT}")
    map_size = _map_size(settings.max_store_bytes)
    make_folder(folder.path)
    with ExitStack() as stack:
        with locked(folder.path):
            presence = stack.enter_context(closing(Presence(folder.users)))
            if presence.is_alone():
                recovery.make_fit(folder, map_size)
                recover_journal(folder.path, settings.max_store_bytes)
            env = stack.enter_context(_open_environment(folder, map_size))
            file = StreamFile(env, folder, min(settings.max_store_bytes, map_size // 2))
        file.forget_dead_readers()
        try:
            yield file
        finally:
            with locked(folder.path):
                stack.close()


def _map_size(max_bytes: int) -> int:
    """The map takes address space alone, but that may be limited too."""
    wanted = 2 * max_bytes + GIB
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return wanted if limit == resource.RLIM_INFINITY else min(wanted, limit // 4)


def _open_environment(folder: StreamFolder, map_size: int) -> lmdb.Environment:
    # LMDB maps its lock file, and on a full disk a sparse one ends the process with SIGBUS.
    if not folder.lock.exists():
        write_atomically(folder.lock, bytes((MAX_READERS + 64) * _BYTES_PER_READER))
    return lmdb.open(
        str(folder.path),
        map_size=map_size,
        mode=0o700,
        readahead=False,
        max_readers=MAX_READERS,
        max_dbs=len(TABLE_NAMES),
        max_spare_txns=1,
    )
