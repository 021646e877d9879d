"""Why a stream cannot be used."""

from collections.abc import Sequence

from rnnserve.models.catalogue import cell_not_found
from rnnserve.stores.base import Store
from rnnserve.stores.records import Header
from rnnserve.stores.streams import Fate
from rnnserve.wire.problems import Problem


async def missing(store: Store, cell: str, ids: Sequence[str]) -> list[Problem]:
    """What to say of streams that have no record."""
    if await store.read_cell(cell) is None:
        raise cell_not_found(cell)
    return list(map(_gone, ids, await store.fates(cell, ids)))


def _gone(id: str, fate: Fate | None) -> Problem:
    if fate == "expired":
        return expired(id)
    if fate == "damaged":
        return Problem("stream_lost", f"stream {id!r} is lost: its stored state was damaged")
    if fate == "lost":
        return Problem(
            "stream_lost",
            f"stream {id!r} is not open: the server recently lost streams to a power "
            "failure or a damaged file",
        )
    return Problem("stream_not_found", f"stream {id!r} is not open")


def expired(id: str) -> Problem:
    return Problem("stream_expired", f"stream {id!r} has expired: it was idle for its whole ttl")


def foreign(id: str) -> Problem:
    return Problem("forbidden", f"stream {id!r} belongs to another key")


def wrong_epoch(id: str, header: Header) -> Problem:
    return Problem(
        "epoch_conflict",
        f"stream {id!r} was opened again since, and has another epoch",
        {"epoch": header.epoch, "seq": header.seq},
    )


def wrong_seq(id: str, current: int, given: int) -> Problem:
    got = f"{given} again, with another input" if given == current > 0 else f"{given!s:.40}"
    return Problem(
        "seq_conflict",
        f"stream {id!r} is at seq {current}, so its next step is {current + 1}; got {got}",
        {"seq": current},
    )
