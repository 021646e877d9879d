"""Which stream an id means, outside a step. Each key and each token has ids of its own."""

from typing import NamedTuple

from rnnserve.models.catalogue import Catalogue
from rnnserve.models.served import ServedModel
from rnnserve.models.versions.loader import again_if_removed
from rnnserve.stores import addresses
from rnnserve.stores.base import Store
from rnnserve.stores.records import Header, Record, has_epoch
from rnnserve.streams import refusals
from rnnserve.streams.states.replay import Replayer
from rnnserve.support.keys import Caller
from rnnserve.wire.problems import Problem
from rnnserve.wire.replies import StreamInfo

_SCAN = 16  # streams read at a time, to find the holders of an id


class Snapshot(NamedTuple):
    """A stream as it stands."""

    header: bytes
    served: ServedModel
    checkpoint: bytes  # of its latest step, with its log replayed


class StreamLookup:
    def __init__(self, store: Store, catalogue: Catalogue, replayer: Replayer) -> None:
        self._store = store
        self._catalogue = catalogue
        self._replayer = replayer

    async def address(self, cell: str, id: str, caller: Caller, owner: str | None = None) -> str:
        """For an admin: `owner`'s stream, else their own, else the only one with this id."""
        own = addresses.address_of(id, addresses.holder_for(caller))
        if owner is not None:
            address = addresses.address_of(id, owner)
            if address != own and not caller.is_admin:
                raise Problem("forbidden", "only an admin may name another owner")
            return address
        if not caller.is_admin:
            return own
        (header,) = await self._store.read_headers(cell, [own])
        # Their own even if it has ended, or a late close would reach another key's stream.
        if header is not None or await self._store.fates(cell, [own]) in (["expired"], ["damaged"]):
            return own
        others = await self._live_with_id(cell, id)
        if len(others) > 1:
            owners = list(map(addresses.holder_of, others))
            detail = f"several keys have a stream {id!r}: name one with ?owner="
            raise Problem("ambiguous_stream", detail, {"owners": owners})
        return others[0] if others else own

    async def header(self, cell: str, address: str, epoch: int | str | None = None) -> bytes:
        """Of an open stream, for a change to follow."""
        (header,) = await self._store.read_headers(cell, [address])
        if header is None:
            raise (await refusals.missing(self._store, cell, [address]))[0]
        self._check(address, header, epoch)
        return header

    @again_if_removed
    async def snapshot(
        self, cell: str, address: str, caller: Caller, epoch: int | str | None = None
    ) -> Snapshot:
        record = await self._record(cell, address, epoch)
        served = await self._catalogue.model(cell, Header.unpack(record.header).version)
        (checkpoint,) = await self._replayer.checkpoints(served, caller.name, [record])
        return Snapshot(record.header, served, checkpoint)

    async def _record(self, cell: str, address: str, epoch: int | str | None) -> Record:
        (record,) = await self._store.read_streams(cell, [address])
        if record is None:
            raise (await refusals.missing(self._store, cell, [address]))[0]
        self._check(address, record.header, epoch)
        return record

    def _check(self, address: str, header: bytes, epoch: int | str | None) -> None:
        fields = Header.unpack(header)
        if fields.deadline <= self._store.now():
            raise refusals.expired(addresses.id_of(address))
        if epoch is not None and not has_epoch(header, epoch):
            raise refusals.wrong_epoch(addresses.id_of(address), fields)

    async def _live_with_id(self, cell: str, id: str) -> list[str]:
        """All of them, or at least two."""
        live: list[str] = []
        after = id
        while len(live) < 2 and (found := await self._store.list_streams(cell, after, _SCAN)):
            for address, header in found:
                if addresses.id_of(address) != id:
                    return live
                if Header.unpack(header).deadline > self._store.now():
                    live.append(address)
            after = found[-1][0]
        return live


def describe(address: str, header: Header) -> StreamInfo:
    return {
        "id": addresses.id_of(address),
        "seq": header.seq,
        "epoch": header.epoch,
        "version": header.version,
        "owner": addresses.holder_of(address),
        "ttl": header.ttl,
        "expires_at": header.deadline,
    }
