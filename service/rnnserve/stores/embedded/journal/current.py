"""Streams as they stand: their records in the database, and their steps in the journal.

Catch up with the journal before a transaction begins. In the other order, a stream that another
worker wrote back meanwhile would be seen in neither place.
"""

from collections.abc import Sequence
from itertools import repeat, starmap

from rnnserve.stores.embedded.database.tables import Tables, Txn, key_of
from rnnserve.stores.embedded.journal.journal import PLACE, Journal, Trail
from rnnserve.stores.records import PIECES_AT, Record

NO_STREAM = Trail(generation=0, header=None)


class CurrentStreams:
    def __init__(self, tables: Tables, journal: Journal) -> None:
        self._tables = tables
        self._journal = journal

    def trail(self, txn: Txn, cell: str, address: str) -> Trail | None:
        """An empty one if it has no steps in the journal. None if there is no such stream."""
        stored = self._tables.header(txn, key_of(cell, address))
        if stored is None:
            return None
        trail = self._journal.trails_of(cell).get(address)
        if trail is not None and trail.generation == stored.generation:
            return trail
        return Trail(stored.generation, stored.header)

    def trails(self, txn: Txn, cell: str, addresses: Sequence[str]) -> list[Trail]:
        """In a reading transaction. This looks in the database only if that has changed."""
        commit = txn.id()
        trails = list(map(self._journal.trails_of(cell).get, addresses, repeat(NO_STREAM)))
        for row, known in enumerate(trails):
            if known.checked_at != commit:
                trail = self.trail(txn, cell, addresses[row])
                if trail is not None:
                    trail.checked_at = commit
                trails[row] = trail or NO_STREAM
        return trails

    def header(self, txn: Txn, cell: str, address: str) -> bytes | None:
        trail = self.trail(txn, cell, address)
        return None if trail is None else trail.header

    def record(self, txn: Txn, cell: str, address: str) -> Record | None:
        """None if there is none, or it is damaged."""
        record = self.unchecked_record(txn, cell, address)
        return record if record and record.is_intact() else None

    def unchecked_record(self, txn: Txn, cell: str, address: str) -> Record | None:
        trail = self.trail(txn, cell, address)
        if trail is None or trail.header is None:
            return None
        pieces = list(starmap(self._journal.ring.read, PLACE.iter_unpack(trail.places)))
        if len(pieces) < trail.header[PIECES_AT]:  # its checkpoint is in the database
            pieces = self._tables.pieces(txn, key_of(cell, address)) + pieces
        return Record(trail.header, pieces)
