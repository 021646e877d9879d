"""Turns what the disk and LMDB raise into the contract's refusals."""

import errno
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lmdb

from rnnserve.support.settings import MIB
from rnnserve.wire.problems import Problem

log = logging.getLogger(__name__)

ANY = OSError, lmdb.Error
DAMAGED_PAGE = lmdb.CorruptedError, lmdb.PageNotFoundError


def report_damaged_page(error: lmdb.Error) -> None:
    log.error("the file of streams is damaged (%s): restart the server to repair it", error)


@contextmanager
def refusing_at_start(data_dir: Path) -> Iterator[None]:
    try:
        yield
    except ANY as error:
        detail = f"the data directory {data_dir} cannot be used: {error}"
        raise Problem("store_unavailable", detail) from None


@contextmanager
def refusing(data_dir: Path) -> Iterator[None]:
    try:
        yield
    except ANY as error:
        raise refusal(data_dir, error) from None


def refusal(data_dir: Path, error: OSError | lmdb.Error) -> Problem:
    if isinstance(error, lmdb.MapFullError):
        detail = "the streams have reached max_store_bytes, so this change was not made"
        return Problem("storage_full", detail)
    if isinstance(error, DAMAGED_PAGE):
        report_damaged_page(error)
        detail = "a part of the file of streams is damaged, until the server is restarted"
        return Problem("store_unavailable", detail)
    code = error.errno if isinstance(error, OSError) else error.code
    # LMDB reports a write that the disk cut short as an I/O error.
    if code in (errno.ENOSPC, errno.EDQUOT) or shutil.disk_usage(data_dir).free <= MIB:
        detail = "the server's disk is full, so this change was not made"
        return Problem("storage_full", detail)
    return Problem("store_unavailable", f"the store failed: {error}")
