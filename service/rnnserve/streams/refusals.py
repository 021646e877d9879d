"""Why a stream cannot be used."""

from collections.abc import Sequence

from rnnserve.models.catalogue import cell_not_found
from rnnserve.stores.addresses import UNKNOWN_HOLDER, address_of, id_of
from rnnserve.stores.base import Store
from rnnserve.stores.records import Header
from rnnserve.stores.streams import Fate
from rnnserve.wire.problems import Problem

NO_DIGEST = 0  # in a header whose latest step can no longer be repeated


async def missing(store: Store, cell: str, addresses: Sequence[str]) -> list[Problem]:
    """What to say of streams that have no record."""
    if await store.read_cell(cell) is None:
        raise cell_not_found(cell)
    ids = list(map(id_of, addresses))
    unowned = [address_of(id, UNKNOWN_HOLDER) for id in ids]
    fates = await store.fates(cell, [*addresses, *unowned])
    return [
        _gone(id, fate or of_unowned)
        for id, fate, of_unowned in zip(ids, fates, fates[len(ids) :], strict=False)
    ]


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


def wrong_epoch(id: str, header: Header) -> Problem:
    return Problem(
        "epoch_conflict",
        f"stream {id!r} was opened again since, and has another epoch",
        {"epoch": header.epoch, "seq": header.seq},
    )


def wrong_seq(id: str, header: Header, given: int) -> Problem:
    current = header.seq
    got = f"{given!s:.40}"
    if given == current > 0 and header.digest == NO_DIGEST:
        got += " again, whose reply was not kept when the stream was migrated"
    elif given == current > 0:
        got += " again, with another input"
    return Problem(
        "seq_conflict",
        f"stream {id!r} is at seq {current}, so its next step is {current + 1}; got {got}",
        {"seq": current},
    )
