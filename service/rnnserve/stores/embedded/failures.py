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

DAMAGED_PAGE = lmdb.CorruptedError, lmdb.PageNotFoundError


def report_damaged_page(error: lmdb.Error) -> None:
    log.error("the file of streams is damaged (%s): restart the server to repair it", error)


@contextmanager
def refusing_at_start(data_dir: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, lmdb.Error) as error:
        detail = f"the data directory {data_dir} cannot be used: {error}"
        raise Problem("store_unavailable", detail) from None


@contextmanager
def refusing(data_dir: Path) -> Iterator[None]:
    try:
        yield
    except lmdb.MapFullError:
        detail = "the streams have reached max_store_bytes, so this change was not made"
        raise Problem("storage_full", detail) from None
    except DAMAGED_PAGE as error:
        report_damaged_page(error)
        detail = "a part of the file of streams is damaged, until the server is restarted"
        raise Problem("store_unavailable", detail) from None
    except (OSError, lmdb.Error) as error:
        code = error.errno if isinstance(error, OSError) else error.code
        # LMDB reports a write that the disk cut short as an I/O error.
        if code in (errno.ENOSPC, errno.EDQUOT) or shutil.disk_usage(data_dir).free <= MIB:
            detail = "the server's disk is full, so this change was not made"
            raise Problem("storage_full", detail) from None
        raise Problem("store_unavailable", f"the store failed: {error}") from None
