"""Moves streams to another version. Each keeps its state and its seq, and moves atomically."""

import asyncio

import numpy as np

from rnnserve.models.catalogue import Catalogue
from rnnserve.models.served import ServedModel
from rnnserve.stores.addresses import id_of
from rnnserve.stores.base import Store
from rnnserve.stores.records import Header, Record
from rnnserve.streams.lookup import Snapshot, StreamLookup, describe
from rnnserve.streams.refusals import NO_DIGEST
from rnnserve.streams.states.layout import record_layout
from rnnserve.support.keys import Caller
from rnnserve.wire.problems import Problem
from rnnserve.wire.replies import Migrated, StreamInfo

_AT_ONCE = 32  # streams, which then share a flush
_ATTEMPTS = 50  # for one stream, whose steps may come between its reading and its writing


class _DoesNotFit(Problem):
    """A stream's states have other shapes than the version's."""


class Migration:
    def __init__(self, store: Store, catalogue: Catalogue, lookup: StreamLookup) -> None:
        self._store = store
        self._catalogue = catalogue
        self._lookup = lookup

    async def of_one(
        self,
        cell: str,
        id: str,
        version: str | None,
        caller: Caller,
        epoch: int | str | None = None,
        owner: str | None = None,
    ) -> StreamInfo:
        target = await self._target(cell, version)
        address = await self._lookup.address(cell, id, caller, owner)
        return describe(address, await self._move(cell, address, target, caller, epoch))

    async def of_all(self, cell: str, version: str | None, caller: Caller) -> Migrated:
        """Those that fit are moved even if others do not."""
        target = await self._target(cell, version)
        migrated = 0
        refused = 0
        cause = None
        after = ""
        while found := await self._store.list_streams(cell, after, _AT_ONCE):
            moves = [
                self._move(cell, address, target, caller)
                for address, header in found
                if Header.unpack(header).version != target.version
            ]
            for outcome in await asyncio.gather(*moves, return_exceptions=True):
                if isinstance(outcome, Header):
                    migrated += 1
                elif isinstance(outcome, _DoesNotFit):
                    refused += 1
                    cause = outcome.detail
                elif not _has_ended(outcome):
                    raise outcome
            after = found[-1][0]
            await asyncio.sleep(0)
        if refused:
            detail = f"{migrated} streams were migrated and {refused} were not: {cause}"
            raise Problem("version_conflict", detail, {"migrated": migrated, "refused": refused})
        return {"version": target.version, "migrated": migrated}

    async def _target(self, cell: str, version: str | None) -> ServedModel:
        target = await self._catalogue.stored(cell, version)
        record_layout(target)  # which refuses one that cannot stream
        return target

    async def _move(
        self,
        cell: str,
        address: str,
        target: ServedModel,
        caller: Caller,
        epoch: int | str | None = None,
    ) -> Header:
        for _ in range(_ATTEMPTS):
            stream = await self._lookup.snapshot(cell, address, caller, epoch)
            if stream.served.version == target.version:
                return Header.unpack(stream.header)
            record = _record_on(target, stream, id_of(address))
            outcome = await self._store.replace_stream(cell, address, stream.header, record)
            if outcome == "replaced":
                return Header.unpack(record.header)
            if outcome == "no_version":
                raise Problem("version_conflict", f"version {target.version} is no longer stored")
        raise Problem("overloaded", f"stream {id_of(address)!r} steps too fast to be migrated")


def _has_ended(error: BaseException) -> bool:
    return isinstance(error, Problem) and error.code.startswith("stream_")


def _record_on(target: ServedModel, stream: Snapshot, id: str) -> Record:
    """A checkpoint without a log, so that no log spans two versions."""
    old = record_layout(stream.served)
    new = record_layout(target)
    header = Header.unpack(stream.header)._replace(version=target.version)
    checkpoint = _state_on(target, stream, id)
    if new.has_memos_like(old):
        checkpoint += stream.checkpoint[old.state_bytes :]
    else:
        header = header._replace(has_output=False)
    # A repeat must never be computed on the new weights, which would give another reply.
    if not (new.has_memos_like(old) and old.has_whole_output(stream.checkpoint)):
        header = header._replace(digest=NO_DIGEST)
    return header.with_checkpoint(checkpoint)


def _state_on(target: ServedModel, stream: Snapshot, id: str) -> bytes:
    layout = record_layout(stream.served)
    old_signature = stream.served.model.stream_signature
    new_signature = target.model.stream_signature
    if old_signature.audio != new_signature.audio:
        detail = f"version {target.version} has another `audio` than stream {id!r} has"
        raise _DoesNotFit("version_conflict", detail, {"version": stream.served.version})
    old_rows = layout.rows([layout.state(stream.checkpoint)])
    new_rows = np.resize(old_rows, (1, new_signature.state_size))
    old = old_signature.state_views(old_rows)
    new = new_signature.state_views(new_rows)
    old_shapes = {name: view.shape[1:] for name, view in old.items()}
    new_shapes = {name: view.shape[1:] for name, view in new.items()}
    if old_shapes != new_shapes or old_rows.shape != new_rows.shape:
        detail = (
            f"stream {id!r} has states of the shapes {old_shapes!s:.300}, "
            f"but version {target.version} has {new_shapes!s:.300}"
        )
        raise _DoesNotFit("version_conflict", detail, {"version": stream.served.version})
    for name, view in new.items():  # the two may keep them in different orders
        view[...] = old[name]
    return new_rows.tobytes()
