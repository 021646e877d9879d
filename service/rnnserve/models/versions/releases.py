"""Changes to the models that are served: uploads, rollbacks and deletions."""

import asyncio
from collections.abc import Mapping
from itertools import compress
from typing import Any, NamedTuple

import rnncell
from rnnserve.models.capacity import check_room, check_servable
from rnnserve.models.catalogue import Catalogue, cell_not_found, check_stored
from rnnserve.models.kinds import outline_of
from rnnserve.models.kinds.files import FileReader
from rnnserve.models.loaded import LoadedModels
from rnnserve.models.served import ServedModel, as_cell
from rnnserve.models.versions import history, writing
from rnnserve.models.versions.descriptions import report_release
from rnnserve.models.versions.loader import VersionLoader, again_if_removed
from rnnserve.stores.base import Store
from rnnserve.stores.cells import CellRecord, History, HistoryEntry, Inventory
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.replies import CellInfo

_UNBUILT = "?"  # in place of a version, to ask for room before the weights take any


class _Listing(NamedTuple):
    revision: int  # read before the cells were
    cells: list[CellRecord]


class Releases:
    """`key` is the name of the key that asks, for the history and the log."""

    def __init__(
        self,
        store: Store,
        catalogue: Catalogue,
        loaded: LoadedModels,
        loader: VersionLoader,
        files: FileReader,
        settings: Settings,
    ) -> None:
        self._store = store
        self._catalogue = catalogue
        self._loaded = loaded
        self._loader = loader
        self._files = files
        self._settings = settings
        self._storing = asyncio.Lock()  # from a check for room until that room is taken

    async def create(self, name: str, descriptor: rnncell.Descriptor) -> CellInfo:
        outline = outline_of(descriptor)
        check_servable(outline, self._settings)
        record = CellRecord(name, outline.stored)
        async with self._storing:
            await self._check_room(record)
            if not await self._store.create_cell(record):
                raise Problem("cell_exists", f"a cell named {name!r} exists already")
        return await self._installed(Inventory.absent(name), record, None)

    async def put(
        self,
        name: str,
        data: bytes,
        descriptor: Mapping[str, Any] | None = None,
        graph: bool = False,
        key: str | None = None,
    ) -> tuple[CellInfo, bool]:
        """Create or replace a model from a saved one or an ONNX file. Says whether it is new."""
        await self._loader.unload_spares()
        async with self._loaded.room_to_build(len(data)) as memory:
            outline, data, contents = await self._files.upload(data, descriptor, graph)
            check_servable(outline, self._settings)
            record = CellRecord(name, outline.stored, _UNBUILT if contents else None)
            listing = await self._check_room(record)
            served = None
            if contents:
                await memory.add(max(0, outline.held_bytes - memory.size))
                served = await self._loaded.build(name, outline, contents)
            is_new = await self._is_free(name)
            record = record._replace(version=served.version if served else None)
            while True:  # again, if another change came between
                earlier = await writing.inventory_to_replace(self._store, name)
                record = record._replace(file_versions=earlier.record.file_versions)
                entries = history.after_release(earlier, self._entry(served, key))
                if await self._write(earlier, record, entries, data if served else None, listing):
                    return await self._installed(earlier, record, served, key), is_new

    async def set_weights(
        self, name: str, arrays: Mapping[str, object], key: str | None = None
    ) -> CellInfo:
        first = await self._catalogue.record(name)
        outline = outline_of(as_cell(await self._catalogue.interface_of(first), "weights to set"))
        await self._loader.unload_spares()
        listing = await self._check_room(first._replace(version=_UNBUILT))
        async with self._loaded.room_to_build(outline.weight_bytes):
            served = await self._loaded.build(name, outline, arrays)
            data = await asyncio.to_thread(served.model.to_bytes)
            while True:  # again, if another change came between
                earlier = await writing.inventory_to_replace(self._store, name)
                if earlier.record.descriptor != first.descriptor:
                    detail = f"{name!r} was replaced or deleted during the upload"
                    raise Problem("version_conflict", detail)
                record = earlier.record._replace(version=served.version)
                entries = history.after_release(earlier, self._entry(served, key))
                if await self._write(earlier, record, entries, data, listing):
                    return await self._installed(earlier, record, served, key)

    @again_if_removed
    async def roll_back(self, name: str, version: str | None, key: str | None = None) -> CellInfo:
        """Make `version` current, or else the one before. It is loaded first, so it works."""
        await self._loader.unload_idle()
        while True:  # again, if another change came between
            earlier = await self._catalogue.inventory(name)
            current = earlier.record.version
            target = history.previous(history.of(earlier), current) if version is None else version
            if target is None:
                detail = f"{name!r} has no earlier version to roll back to"
                raise Problem("version_conflict", detail, {"version": current})
            check_stored(earlier, target)
            served = await self._catalogue.model(name, target)
            check_servable(served.outline, self._settings)
            record = earlier.record._replace(descriptor=served.outline.stored, version=target)
            entries = history.after_rollback(earlier, target, served.outline)
            if await self._write(earlier, record, entries, saved=None):
                return await self._installed(earlier, record, served, key)

    async def delete(self, name: str) -> None:
        if not await self._store.delete_cell(name):
            raise cell_not_found(name)
        await self._loader.unload_unused(name)

    async def _is_free(self, name: str) -> bool:
        try:
            return await self._store.read_cell(name) is None
        except Problem as problem:
            if problem.code != "cell_damaged":
                raise
            return False

    def _entry(self, served: ServedModel | None, key: str | None) -> HistoryEntry | None:
        if served is None:
            return None
        now = self._store.now()
        return history.new_entry(served.version, served.outline, now, key=key or None)

    async def _write(
        self,
        earlier: Inventory,
        record: CellRecord,
        entries: History,
        saved: bytes | None,
        listing: _Listing | None = None,
    ) -> bool:
        async with self._storing:
            await self._check_room(record, listing)
            return await writing.make_current(
                self._store, self._settings, earlier, record, entries, saved
            )

    async def _check_room(self, record: CellRecord, listing: _Listing | None = None) -> _Listing:
        """The listing of a request's first check serves its second, if nothing came between."""
        revision = await self._store.revision()
        if listing is None or listing.revision != revision:
            listing = _Listing(revision, await self._store.list_cells())
        older = self._loaded.retired([record, *listing.cells])
        in_use = await self._store.are_in_use(list(older)) if older else []
        retired = [served.outline for served in compress(older.values(), in_use)]
        check_room(record, listing.cells, retired, self._settings)
        return listing

    async def _installed(
        self,
        earlier: Inventory,
        record: CellRecord,
        served: ServedModel | None,
        key: str | None = None,
    ) -> CellInfo:
        """Serve what was just stored, and describe it."""
        name = record.name
        self._catalogue.names.add(name)
        if served:
            self._loaded.add(name, served)
        await self._loader.unload_unused(name)
        inventory = await self._store.read_inventory(name) or Inventory.absent(name)
        inventory = inventory._replace(record=record)  # another may have followed
        info = self._catalogue.described(inventory)
        if warning := report_release(earlier, record, key):
            info["warnings"] = [*info["warnings"], warning]
        return info
