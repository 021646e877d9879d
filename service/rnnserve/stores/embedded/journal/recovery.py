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


def recover(folder: Path, max_store_bytes: int) -> None:
    """Keep the unflushed entries as far as they are complete. No later one was acknowledged."""
    with closing(Ring(folder)) as ring:
        marks = ring.marks
        end = max(marks[START], marks[FLUSHED])
        is_marked = _LEAST_BYTES <= marks[CAPACITY] <= _MOST_BYTES
        if is_marked and end - marks[START] <= marks[CAPACITY]:
            while (entry := entries.read(ring, end)) and entries.is_complete(ring, entry):
                end = entry.end
        else:
            if ring.file_size():
                log.error("the marks of %s are damaged, so the steps in it are lost", ring.path)
            marks[START] = end
        marks[END] = end
        ring.flush()

        if marks[START] == end:
            wanted = min(_MOST_BYTES, max_store_bytes, shutil.disk_usage(folder).free // 4)
            marks[CAPACITY] = max(wanted, _LEAST_BYTES)
            ring.empty()
        marks[FREE] = marks[START]
        # Complete entries may lie past a torn one. They must never pass for later ones.
        marks[RUN] = secrets.randbits(64)
        ring.flush_marks()
