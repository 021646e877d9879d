"""Opening, reading, listing and closing streams."""

import asyncio
import secrets
from typing import Any

import numpy as np
from xxhash import xxh32

from rnnserve.models import arrays
from rnnserve.models.catalogue import Catalogue
from rnnserve.models.served import ServedModel
from rnnserve.stores import addresses
from rnnserve.stores.base import Store
from rnnserve.stores.records import Header, has_epoch
from rnnserve.streams.live.registry import LiveStreams
from rnnserve.streams.lookup import StreamLookup, describe
from rnnserve.streams.states.cache import StateCache
from rnnserve.streams.states.layout import record_layout
from rnnserve.streams.steps import StepQueue
from rnnserve.support.keys import Caller
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.replies import StreamInfo, StreamPage
from rnnserve.wire.requests import OpenStream

_SCAN = 250  # headers read at a time, to fill a page
_NO_EPOCH = ""  # which no stream has


class Streams:
    """`owner` says whose stream an admin means. See `StreamLookup.address`."""

    def __init__(
        self,
        store: Store,
        catalogue: Catalogue,
        lookup: StreamLookup,
        steps: StepQueue,
        live: LiveStreams,
        state_cache: StateCache,
        settings: Settings,
    ) -> None:
        self._store = store
        self._catalogue = catalogue
        self._lookup = lookup
        self._steps = steps
        self._live = live
        self._state_cache = state_cache
        self._settings = settings

    async def open(
        self, cell: str, id: str, request: OpenStream, caller: Caller
    ) -> tuple[StreamInfo, bool]:
        """The stream, and whether it is new: the open may be a repeat, or may resume the stream."""
        address = addresses.address_of(id, addresses.holder_for(caller))
        epoch = secrets.randbits(53) if request.epoch is None else request.epoch  # exact in JSON
        ttl = request.ttl or self._settings.stream_ttl
        origin = _digest(request)
        while True:  # again, if the id was taken or the version removed meanwhile
            (record,) = await self._store.read_streams(cell, [address])
            if record and Header.unpack(record.header).deadline > self._store.now():
                if not request.resume:
                    _check_repeat(id, record.header, epoch, origin)
                return describe(address, Header.unpack(record.header)), False
            await self._live.check_room_for_stored(caller.name)
            served, state = await self._origin(cell, request, caller)
            now = self._store.now()
            header = Header.opening(now, ttl, served.version, epoch, origin)
            self._steps.pin(cell, address, _NO_EPOCH)  # they were sent to an earlier stream
            record = header.with_checkpoint(state)
            outcome = await self._store.open_stream(cell, address, record, now)
            if outcome == "opened":
                self._state_cache.put(cell, served.version, [address], [record.header], [state])
                return describe(address, header), True
            if outcome == "full":
                limit = self._settings.max_streams
                raise Problem("too_many_streams", f"{limit} streams are open (max_streams)")
            if outcome == "over_share":
                detail = "this key is over its share, and the rest is held back for other keys"
                raise Problem("too_many_streams", f"{detail} (max_streams)")
            if outcome == "no_version":
                await self._catalogue.unload_unused(cell)

    async def read(
        self,
        cell: str,
        id: str,
        caller: Caller,
        epoch: int | str | None = None,
        owner: str | None = None,
    ) -> dict[str, Any]:
        """The members of `replies.StreamInfo`, with the states and the latest frame of output."""
        address = await self._lookup.address(cell, id, caller, owner)
        stream = await self._lookup.snapshot(cell, address, caller, epoch)
        header = Header.unpack(stream.header)
        layout = record_layout(stream.served)
        (state,) = layout.rows([layout.state(stream.checkpoint)])
        out = layout.last_output(stream.checkpoint) if header.has_output else None
        outputs = {} if out is None else stream.served.named(out, None)
        return {**describe(address, header), **stream.served.named_states(state), **outputs}

    async def close(
        self,
        cell: str,
        id: str,
        caller: Caller,
        epoch: int | str | None = None,
        owner: str | None = None,
    ) -> None:
        address = await self._lookup.address(cell, id, caller, owner)
        while True:  # again, if a step came between
            header = await self._lookup.header(cell, address, epoch)
            self._steps.pin(cell, address, Header.unpack(header).epoch)
            if await self._store.close_stream(cell, address, header):
                return

    async def epoch(self, cell: str, id: str, caller: Caller) -> int | str:
        """Of the caller's own stream."""
        address = addresses.address_of(id, addresses.holder_for(caller))
        return Header.unpack(await self._lookup.header(cell, address)).epoch

    async def page(
        self, cell: str, caller: Caller, after: str, limit: int, owner: str | None = None
    ) -> StreamPage:
        """`after` is an id, or ID/OWNER where a page ended among the streams of one id."""
        await self._catalogue.record(cell)
        holder = owner
        if not caller.is_admin:
            holder = addresses.holder_of(await self._lookup.address(cell, "", caller, owner))
        id, has_owner, last_owner = after.partition("/")
        address = addresses.address_of(id, last_owner if has_owner else addresses.LAST_HOLDER)
        shown: list[StreamInfo] = []
        size = limit + 1
        while len(shown) <= limit and (
            found := await self._store.list_streams(cell, address, size)
        ):
            now = self._store.now()
            for address, header in found:
                if holder is None or holder == addresses.holder_of(address):
                    info = describe(address, Header.unpack(header))
                    if info["expires_at"] > now:
                        shown.append(info)
            size = _SCAN
            await asyncio.sleep(0)  # other keys' streams may be many
        return {"streams": shown[:limit], "next": _next(shown, limit)}

    async def _origin(
        self, cell: str, request: OpenStream, caller: Caller
    ) -> tuple[ServedModel, bytes]:
        """The version and the state that a new stream begins with."""
        if request.fork_of is None:
            served = await self._catalogue.stored(cell, request.version)
            return served, _initial_state(served, request)
        address = await self._lookup.address(cell, request.fork_of, caller, request.fork_owner)
        parent = await self._lookup.snapshot(cell, address, caller, request.fork_epoch)
        version = parent.served.version
        if request.version not in (None, version):
            detail = f"stream {request.fork_of!r} is on version {version}, not {request.version!r}"
            raise Problem("version_conflict", detail, {"version": version})
        return parent.served, record_layout(parent.served).state(parent.checkpoint)


def _check_repeat(id: str, header: bytes, epoch: int | str, origin: int) -> None:
    """Refuse an open of an id that is taken, unless it is the one that took it."""
    if not has_epoch(header, epoch):
        raise Problem("stream_exists", f"stream {id!r} is open already")
    if Header.unpack(header).origin != origin:
        detail = f"stream {id!r} was opened with this epoch, but other fields"
        raise Problem("stream_exists", detail)


def _next(shown: list[StreamInfo], limit: int) -> str | None:
    if len(shown) <= limit:
        return None
    last, following = shown[limit - 1 : limit + 1]
    return f"{last['id']}/{last['owner']}" if last["id"] == following["id"] else last["id"]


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
        if array.shape == (*state.shape[:1], 1, *state.shape[1:]):  # as a forward gives it
            array = array.reshape(state.shape)
        if array.shape != state.shape:
            detail = f"{name} must have shape {state.shape}, got {array.shape}"
            raise Problem("invalid_tensor", detail)
        state[...] = array
    return rows.tobytes()
