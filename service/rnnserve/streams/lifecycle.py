"""Opening, reading, listing and closing streams."""

import asyncio
import secrets

from xxhash import xxh32

import rnncell
from rnnserve.models import arrays
from rnnserve.models.catalogue import Catalogue, again_if_swept
from rnnserve.models.served import Model
from rnnserve.stores import records
from rnnserve.stores.base import Store
from rnnserve.streams import refusals
from rnnserve.streams.steps import Steps
from rnnserve.support.keys import Caller
from rnnserve.support.problems import Problem
from rnnserve.support.settings import Settings
from rnnserve.wire.replies import StreamInfo, StreamPage
from rnnserve.wire.requests import OpenStream

_SCAN = 250  # headers read at a time, to fill a page
_NO_EPOCH = ""  # which no stream has


class Streams:
    def __init__(
        self, store: Store, catalogue: Catalogue, steps: Steps, settings: Settings
    ) -> None:
        self._steps = steps
        self._store, self._catalogue, self._settings = store, catalogue, settings

    async def open(
        self, cell: str, id: str, request: OpenStream, caller: Caller
    ) -> tuple[StreamInfo, bool]:
        """The stream, and whether it is new: an open that names its epoch may be repeated."""
        epoch = secrets.randbits(53) if request.epoch is None else request.epoch  # exact in JSON
        ttl, origin = request.ttl or self._settings.stream_ttl, _digest(request)
        while True:  # again, if the id was taken or the version removed meanwhile
            (record,) = await self._store.read_streams(cell, [id])
            if record is not None and (live := records.header(record)).deadline > self._store.now():
                if not records.has_epoch(record, epoch) or live.owner != caller.name:
                    raise Problem("stream_exists", f"stream {id!r} is open already")
                if live.origin != origin:
                    detail = f"stream {id!r} was opened with this epoch, but other fields"
                    raise Problem("stream_exists", detail)
                return _describe(id, live), False
            model, state = await self._origin(cell, request, caller)
            now = self._store.now()
            header = records.Header(0, now + ttl, ttl, model.version, epoch, caller.name, origin)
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
    ) -> StreamInfo:
        record, model = await self._with_model(cell, id, caller, epoch)
        info = _describe(id, records.header(record))
        states = model.records.states(model.records.table([record]))
        info["h_n"] = states["h"][:, 0]
        if "c" in states:
            info["c_n"] = states["c"][:, 0]
        return info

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

    @again_if_swept
    async def _with_model(
        self, cell: str, id: str, caller: Caller, epoch: int | str | None = None
    ) -> tuple[bytes, Model]:
        record = await self._live(cell, id, caller, epoch)
        return record, await self._catalogue.model(cell, records.header(record).version)

    @again_if_swept
    async def _stored_model(self, cell: str, version: str | None) -> Model:
        if version is not None and version in await self._store.list_versions(cell):
            return await self._catalogue.model(cell, version)
        return await self._catalogue.current(cell, version)

    async def _origin(self, cell: str, request: OpenStream, caller: Caller) -> tuple[Model, bytes]:
        """The version and the state that a new stream begins with."""
        wanted = request.version
        if request.fork_of is not None:
            parent, model = await self._with_model(
                cell, request.fork_of, caller, request.fork_epoch
            )
            if wanted not in (None, version := model.version):
                detail = f"stream {request.fork_of!r} is on version {version}, not {wanted!r}"
                raise Problem("version_conflict", detail, {"version": version})
            return model, model.records.state(parent)
        model = await self._stored_model(cell, wanted)
        model.cell.require("streams")
        _check_can_stream(model.descriptor)
        return model, _initial_state(model, request)


def why_cannot_stream(descriptor: rnncell.Descriptor) -> str | None:
    if descriptor.direction != "forward":
        return f"its direction is {descriptor.direction!r}"
    return "it pools over time" if descriptor.pools else None


def _check_can_stream(descriptor: rnncell.Descriptor) -> None:
    if not (cause := why_cannot_stream(descriptor)):
        return
    raise Problem(
        "unsupported", f"this cell cannot stream: {cause}, so it needs the whole sequence at once"
    )


def _digest(request: OpenStream) -> int:
    digest = xxh32(
        f"{request.fork_of} {request.fork_epoch} {request.version} {request.ttl}".encode()
    )
    for name, tensor in ("h0", request.h0), ("c0", request.c0):
        if tensor is not None:
            digest.update(name.encode() + arrays.floats(name, tensor).tobytes())
    return digest.intdigest()


def _initial_state(model: Model, request: OpenStream) -> bytes:
    states = model.records.states(table := model.records.blank_table())
    for name, tensor in ("h", request.h0), ("c", request.c0):
        if tensor is None:
            continue
        if name not in states:
            raise Problem("invalid_tensor", f"this cell takes no {name}0")
        array, state = arrays.finite_floats(f"{name}0", tensor), states[name][:, 0]
        if array.shape != state.shape:
            detail = f"{name}0 must have shape {state.shape}, got {array.shape}"
            raise Problem("invalid_tensor", detail)
        state[...] = array
    return model.records.state(table.tobytes())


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
