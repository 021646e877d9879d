"""Opening, reading, listing and closing streams."""

import secrets

import numpy as np

import rnncell
from rnnserve import arrays
from rnnserve.catalogue import Catalogue
from rnnserve.model import Model
from rnnserve.problems import Problem
from rnnserve.settings import Settings
from rnnserve.stores.base import Store
from rnnserve.streams import records, refusals
from rnnserve.wire.replies import StreamInfo, StreamPage
from rnnserve.wire.requests import OpenStream


class Streams:
    def __init__(self, store: Store, catalogue: Catalogue, settings: Settings) -> None:
        self._store, self._catalogue, self._settings = store, catalogue, settings

    async def open(
        self, cell: str, id: str, request: OpenStream, owner: str
    ) -> tuple[StreamInfo, bool]:
        """The stream, and whether it is new: an open that names its epoch may be repeated."""
        epoch = secrets.randbits(53) if request.epoch is None else request.epoch  # exact in JSON
        ttl = request.ttl or self._settings.stream_ttl
        while True:  # again, if the id was taken or the version removed meanwhile
            (record,) = await self._store.read_streams(cell, [id])
            if record is not None and (live := records.header(record)).deadline > self._store.now():
                if live.epoch != epoch:
                    raise Problem("stream_exists", f"stream {id!r} is open already")
                return _describe(id, live), False
            model, state = await self._origin(cell, request)
            now = self._store.now()
            header = records.Header(0, now + ttl, ttl, model.version, epoch, owner)
            outcome = await self._store.open_stream(cell, id, header.pack() + state, now)
            if outcome == "opened":
                return _describe(id, header), True
            if outcome == "full":
                limit = self._settings.max_streams
                raise Problem("too_many_streams", f"{limit} streams are open (max_streams)")
            if outcome == "no_version":
                await self._catalogue.unload_unused(cell)

    async def read(self, cell: str, id: str, epoch: str | None = None) -> StreamInfo:
        record = await self._live(cell, id, epoch)
        header = records.header(record)
        model = await self._catalogue.model(cell, header.version)
        h, c = model.records.unpack(model.records.states([record]))
        info = _describe(id, header)
        info["h_n"] = h[:, 0]
        if c is not None:
            info["c_n"] = c[:, 0]
        return info

    async def close(self, cell: str, id: str, epoch: str | None = None) -> None:
        while not await self._store.close_stream(cell, id, await self._live(cell, id, epoch)):
            pass  # a step came between

    async def page(self, cell: str, after: str, limit: int) -> StreamPage:
        await self._catalogue.record(cell)
        found = await self._store.list_streams(cell, after, limit + 1)
        described = (_describe(id, records.header(record)) for id, record in found[:limit])
        now = self._store.now()
        return {
            "streams": [info for info in described if info["expires_at"] > now],
            "next": found[limit - 1][0] if len(found) > limit else None,
        }

    async def _live(self, cell: str, id: str, epoch: str | None = None) -> bytes:
        (record,) = await self._store.read_streams(cell, [id])
        if record is None:
            raise (await refusals.missing(self._store, cell, [id]))[0]
        header = records.header(record)
        if header.deadline <= self._store.now():
            raise refusals.expired(id)
        if epoch not in (None, str(header.epoch)):
            raise refusals.wrong_epoch(id, header)
        return record

    async def _origin(self, cell: str, request: OpenStream) -> tuple[Model, bytes]:
        """The version and the state that a new stream begins with."""
        wanted = request.version
        if request.fork_of is not None:
            parent = await self._live(cell, request.fork_of)
            if wanted not in (None, version := records.header(parent).version):
                detail = f"stream {request.fork_of!r} is on version {version}, not {wanted!r}"
                raise Problem("version_conflict", detail, {"version": version})
            model = await self._catalogue.model(cell, version)
            return model, model.records.states([parent])[0]
        if wanted is not None and wanted in await self._store.list_versions(cell):
            model = await self._catalogue.model(cell, wanted)
        else:
            model = await self._catalogue.current(cell, wanted)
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


def _initial_state(model: Model, request: OpenStream) -> bytes:
    shapes, given = model.records.shapes, {"h": request.h0, "c": request.c0}
    if "c" not in shapes and request.c0 is not None:
        raise Problem("invalid_tensor", "this cell takes no c0")
    state = {}
    for name, shape in shapes.items():
        if (tensor := given[name]) is None:
            array = np.zeros(shape, np.float32)
        elif (array := arrays.finite_floats(f"{name}0", tensor)).shape != shape:
            raise Problem("invalid_tensor", f"{name}0 must have shape {shape}, got {array.shape}")
        state[name] = array
    return model.records.join(state["h"], state.get("c")).tobytes()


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
