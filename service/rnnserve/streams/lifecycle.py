"""Opening, reading, listing and closing streams."""

import asyncio
import secrets
from typing import Any

import numpy as np
from xxhash import xxh32

from rnnserve.models import arrays
from rnnserve.models.catalogue import Catalogue, again_if_removed
from rnnserve.models.served import ServedModel
from rnnserve.stores import records
from rnnserve.stores.base import Store
from rnnserve.streams import refusals
from rnnserve.streams.states import record_layout
from rnnserve.streams.steps import StepQueue
from rnnserve.support.keys import Caller
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.replies import StreamInfo, StreamPage
from rnnserve.wire.requests import OpenStream

_SCAN = 250  # headers read at a time, to fill a page
_NO_EPOCH = ""  # which no stream has


class Streams:
    def __init__(
        self, store: Store, catalogue: Catalogue, steps: StepQueue, settings: Settings
    ) -> None:
        self._steps = steps
        self._store = store
        self._catalogue = catalogue
        self._settings = settings

    async def open(
        self, cell: str, id: str, request: OpenStream, caller: Caller
    ) -> tuple[StreamInfo, bool]:
        """The stream, and whether it is new: an open that names its epoch may be repeated."""
        epoch = secrets.randbits(53) if request.epoch is None else request.epoch  # exact in JSON
        ttl = request.ttl or self._settings.stream_ttl
        origin = _digest(request)
        while True:  # again, if the id was taken or the version removed meanwhile
            (record,) = await self._store.read_streams(cell, [id])
            live = None if record is None else records.header(record)
            if record and live and live.deadline > self._store.now():
                if not records.has_epoch(record, epoch) or live.owner != caller.name:
                    raise Problem("stream_exists", f"stream {id!r} is open already")
                if live.origin != origin:
                    detail = f"stream {id!r} was opened with this epoch, but other fields"
                    raise Problem("stream_exists", detail)
                return _describe(id, live), False
            served, state = await self._origin(cell, request, caller)
            now = self._store.now()
            header = records.Header(0, now + ttl, ttl, served.version, epoch, caller.name, origin)
            self._steps.pin(cell, id, _NO_EPOCH)  # they were sent to an earlier stream
            outcome = await self._store.open_stream(cell, id, header.pack() + state, now)
            if outcome == "opened":
                return _describe(id, header), True
            if outcome == "full":
                limit = self._settings.max_streams
                raise Problem("too_many_streams", f"{limit} streams are open (max_streams)")
            if outcome == "over_share":
                detail = "this key is over its share, and the rest is held back for other keys"
                raise Problem("too_many_streams", f"{detail} (max_streams)")
            if outcome == "no_version":
                await self._catalogue.unload_unused(cell)

    async def read(
        self, cell: str, id: str, caller: Caller, epoch: int | str | None = None
    ) -> dict[str, Any]:
        """The members of `replies.StreamInfo`, with the states."""
        record, served = await self._with_model(cell, id, caller, epoch)
        rows = record_layout(served).table([record])["state"]
        return {**_describe(id, records.header(record)), **served.named_states(rows[0])}

    async def close(
        self, cell: str, id: str, caller: Caller, epoch: int | str | None = None
    ) -> None:
        while True:  # again, if a step came between
            record = await self._live(cell, id, caller, epoch)
            self._steps.pin(cell, id, records.header(record).epoch)
            if await self._store.close_stream(cell, id, record):
                return

    async def epoch(self, cell: str, id: str, caller: Caller) -> int | str:
        return records.header(await self._live(cell, id, caller, None)).epoch

    async def page(self, cell: str, caller: Caller, after: str, limit: int) -> StreamPage:
        await self._catalogue.record(cell)
        shown: list[StreamInfo] = []
        size = limit + 1
        while len(shown) <= limit and (found := await self._store.list_streams(cell, after, size)):
            now = self._store.now()
            for id, record in found:
                header = records.header(record)
                if header.deadline > now and caller.oversees(header.owner):
                    shown.append(_describe(id, header))
            after, size = found[-1][0], _SCAN
            await asyncio.sleep(0)  # other keys' streams may be many
        return {
            "streams": shown[:limit],
            "next": shown[limit - 1]["id"] if len(shown) > limit else None,
        }

    async def _live(self, cell: str, id: str, caller: Caller, epoch: int | str | None) -> bytes:
        (record,) = await self._store.read_streams(cell, [id])
        if record is None:
            raise (await refusals.missing(self._store, cell, [id]))[0]
        header = records.header(record)
        if header.deadline <= self._store.now():
            raise refusals.expired(id)
        if not caller.oversees(header.owner):
            raise refusals.foreign(id)
        if epoch is not None and not records.has_epoch(record, epoch):
            raise refusals.wrong_epoch(id, header)
        return record

    @again_if_removed
    async def _with_model(
        self, cell: str, id: str, caller: Caller, epoch: int | str | None = None
    ) -> tuple[bytes, ServedModel]:
        record = await self._live(cell, id, caller, epoch)
        return record, await self._catalogue.model(cell, records.header(record).version)

    @again_if_removed
    async def _stored_model(self, cell: str, version: str | None) -> ServedModel:
        if version is not None and version in await self._store.list_versions(cell):
            return await self._catalogue.model(cell, version)
        return await self._catalogue.current(cell, version)

    async def _origin(
        self, cell: str, request: OpenStream, caller: Caller
    ) -> tuple[ServedModel, bytes]:
        """The version and the state that a new stream begins with."""
        if request.fork_of is None:
            served = await self._stored_model(cell, request.version)
            return served, _initial_state(served, request)
        parent, served = await self._with_model(cell, request.fork_of, caller, request.fork_epoch)
        version = served.version
        if request.version not in (None, version):
            detail = f"stream {request.fork_of!r} is on version {version}, not {request.version!r}"
            raise Problem("version_conflict", detail, {"version": version})
        return served, record_layout(served).state(parent)


def _digest(request: OpenStream) -> int:
    fields = f"{request.fork_of} {request.fork_epoch} {request.version} {request.ttl}"
    digest = xxh32(fields.encode())
    # The order is part of the stored format, since records keep this digest.
    for name, tensor in sorted(request.named_tensors().items(), reverse=True):
        digest.update(name.encode() + arrays.floats(f"{name:.80}", tensor).tobytes())
    return digest.intdigest()


def _initial_state(served: ServedModel, request: OpenStream) -> bytes:
    signature = served.model.stream_signature
    rows = np.zeros((1, signature.state_size), np.float32)
    views = signature.state_views(rows)
    for name, tensor in request.named_tensors().items():
        if name not in views:
            raise served.model.signature.refusal_of(name, views)
        array = arrays.finite_floats(name, tensor)
        state = views[name][0]
        if array.shape != state.shape:
            detail = f"{name} must have shape {state.shape}, got {array.shape}"
            raise Problem("invalid_tensor", detail)
        state[...] = array
    return rows.tobytes()


def _describe(id: str, header: records.Header) -> StreamInfo:
    return {
        "id": id,
        "seq": header.seq,
        "epoch": header.epoch,
        "version": header.version,
        "owner": header.owner,
        "ttl": header.ttl,
        "expires_at": header.deadline,
    }
