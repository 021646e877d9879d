"""Why a stream cannot be used."""

from collections.abc import Sequence

from rnnserve.catalogue import cell_not_found
from rnnserve.problems import Problem
from rnnserve.stores.base import Fate, Store
from rnnserve.streams.records import Header
from rnnserve.streams.rows import Row


async def missing(store: Store, cell: str, ids: Sequence[str]) -> list[Problem]:
    """What to say of streams that have no record."""
    if await store.read_cell(cell) is None:
        raise cell_not_found(cell)
    return list(map(_gone, ids, await store.fates(cell, ids)))


def _gone(id: str, fate: Fate | None) -> Problem:
    if fate == "expired":
        return expired(id)
    if fate == "lost":
        return Problem(
            "stream_lost",
            f"stream {id!r} is not open: the server recently lost all its streams to a power "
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


def in_doubt(rows: list[Row], is_many: bool) -> Problem | None:
    """A commit that went unconfirmed fails its whole request: `errors` lists only unmoved streams.

    It gives the seq of each step that may have lasted, so that one sent as "any" can be repeated.
    """
    doubts = {row: row.error for row in rows if row.error and row.error.code == "outcome_unknown"}
    if not doubts:
        return None
    seq = [row.reached if row in doubts or not row.error else None for row in rows]
    detail = f"{next(iter(doubts.values()))}. Sent again with this seq, the step counts once"
    return Problem("outcome_unknown", detail, {"seq": seq if is_many else seq[0]})
