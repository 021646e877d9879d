"""Finds where the journal ends, after a crash or a power cut. Nobody else may have it open."""

import logging
import secrets
import shutil
from contextlib import closing
from pathlib import Path

from rnnserve.stores.embedded.journal import entries
from rnnserve.stores.embedded.journal.ring import CAPACITY, END, FLUSHED, FREE, RUN, START, Ring
from rnnserve.support.settings import KIB, MIB

log = logging.getLogger(__name__)

# A stream's entries must stay until its next checkpoint, or it is written twice. This holds that
# long for a thousand streams with states of 72 KB.
_MOST_BYTES = 256 * MIB
_LEAST_BYTES = 64 * KIB
_LONGEST_GAP = 16 * MIB  # of damage, past which no later entry is looked for


def recover(folder: Path, max_store_bytes: int) -> None:
    """Keep the unflushed entries as far as they are complete. No later one was acknowledged."""
    with closing(Ring(folder)) as ring:
        marks = ring.marks
        if _mend_marks(ring):
            end = _end(ring)
        else:
            if ring.file_size():
                log.error("the marks of %s are damaged, so the steps in it are lost", ring.path)
            end = marks[FREE] = marks[START] = 0
        marks[END] = end
        marks[FLUSHED] = min(marks[FLUSHED], end)
        ring.flush()

        if marks[START] == end:
            wanted = min(_MOST_BYTES, max_store_bytes, shutil.disk_usage(folder).free // 4)
            marks[CAPACITY] = max(wanted, _LEAST_BYTES)
            ring.empty()
        marks[FREE] = marks[START]
        # Complete entries may lie past a torn one. They must never pass for later ones.
        marks[RUN] = secrets.randbits(64)
        ring.flush_marks()


def _mend_marks(ring: Ring) -> bool:
    """Whether they are fit for use. They have no checksum, but one can stand in for another."""
    marks = ring.marks
    if not _LEAST_BYTES <= marks[CAPACITY] <= _MOST_BYTES:
        return False
    if marks[START] != marks[END] and not entries.read(ring, marks[START]):
        # The entries from FREE to START do no harm: all have been written back, or replaced.
        oldest = entries.read(ring, marks[FREE])
        if oldest and entries.is_complete(ring, oldest):
            marks[START] = marks[FREE]
    if marks[START] % marks[CAPACITY] == 0 and 0 < marks[START] - marks[FLUSHED] <= marks[CAPACITY]:
        marks[FLUSHED] = marks[START]  # a worker died within `Ring.empty`
    possible = range(marks[START], marks[START] + marks[CAPACITY] + 1)
    if marks[FLUSHED] not in possible:
        marks[FLUSHED] = marks[END]
    return marks[FLUSHED] in possible


def _end(ring: Ring) -> int:
    """Of the entries that were flushed, damaged or not, and of the complete ones after them."""
    marks = ring.marks
    flushed = marks[FLUSHED]
    is_between_entries = flushed == marks[END] or entries.read(ring, flushed)
    end = flushed if is_between_entries else marks[START]
    while True:
        entry = entries.read(ring, end)
        if entry and (end < flushed or entries.is_complete(ring, entry)):
            end = entry.end
        elif end < flushed:
            end = entries.next_readable(ring, end, flushed)
        else:
            flushed = _flushed_past(ring, end)
            if flushed == end:
                return end


def _flushed_past(ring: Ring, bad: int) -> int:
    """A later mark, if a later entry shows that the one at `bad` was flushed. Otherwise `bad`.

    The marks on the disk are seconds behind. This tells damage since then from a torn write.
    """
    position = bad
    while True:
        entry = entries.read(ring, position)
        if entry is None:
            limit = position + min(_LONGEST_GAP, ring.marks[CAPACITY])
            position = entries.next_readable(ring, position, limit)
            if position == limit:
                return bad
        elif entry.flushed > bad and entries.is_complete(ring, entry):
            return entry.flushed
        else:
            position = entry.end
