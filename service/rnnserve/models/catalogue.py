"""Models by name. The store says which version is current; this process keeps them loaded."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

import rnncell
from rnnserve.models.capacity import check_room, check_servable
from rnnserve.models.kinds import Outline, from_stored, outline_of
from rnnserve.models.kinds.files import FileReader
from rnnserve.models.loaded import LoadedModels
from rnnserve.models.served import ServedModel, as_cell
from rnnserve.models.versions import history, writing
from rnnserve.models.versions.descriptions import describe, report_release
from rnnserve.models.versions.loader import VersionLoader, again_if_removed
from rnnserve.stores.base import Store
from rnnserve.stores.cells import CellRecord, History, HistoryEntry, Inventory, VersionKey
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.replies import CellInfo

log = logging.getLogger(__name__)

_UNBUILT = "?"  # in place of a version, to ask for room before the weights take any


class _Listing(NamedTuple):
    revision: int  # read before the cells were
    cells: list[CellRecord]


def cell_not_found(name: str) -> Problem:
    return Problem("cell_not_found", f"there is no cell named {name!r}")


def _check_current(record: CellRecord, expected: str | None) -> None:
    if expected not in (None, record.version):
        raise Problem(
            "version_conflict",
            f"the current version of {record.name!r} is {record.version}, not {expected!r}",
            {"version": record.version},
        )


def _check_stored(inventory: Inventory, version: str) -> None:
    record = inventory.record
    if version not in inventory.versions:
        detail = f"{record.name!r} has no stored version {version!r}"
        raise Problem("version_conflict", detail, {"version": record.version})


class Catalogue:
    def __init__(self, store: Store, loaded: LoadedModels, settings: Settings) -> None:
        self._store = store
        self._loaded = loaded
        self._settings = settings
        self._files = FileReader(settings)
        self._loader = VersionLoader(store, loaded, self._files)
        self._reported: set[VersionKey] = set()  # as unusable, in the log
        self._refreshed: int | None = None  # the store's revision that the models reflect
        self._uncompiled: list[CellRecord] = []  # cells that are waiting for their weights
        self._storing = asyncio.Lock()  # from a check for room until that room is taken
        self.names: set[str] = set()  # the cells that this worker has lately seen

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
        first = await self.record(name)
        outline = outline_of(as_cell(await self._interface(first), "weights to set"))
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
            earlier = await self._inventory(name)
            current = earlier.record.version
            target = history.previous(history.of(earlier), current) if version is None else version
            if target is None:
                detail = f"{name!r} has no earlier version to roll back to"
                raise Problem("version_conflict", detail, {"version": current})
            _check_stored(earlier, target)
            served = await self.model(name, target)
            check_servable(served.outline, self._settings)
            record = earlier.record._replace(descriptor=served.outline.stored, version=target)
            entries = history.after_rollback(earlier, target, served.outline)
            if await self._write(earlier, record, entries, saved=None):
                return await self._installed(earlier, record, served, key)

    async def delete(self, name: str) -> None:
        if not await self._store.delete_cell(name):
            raise cell_not_found(name)
        await self.unload_unused(name)

    async def record(self, name: str) -> CellRecord:
        record = await self._store.read_cell(name)
        if record is None:
            raise cell_not_found(name)
        self.names.add(name)
        return record

    async def outline(self, name: str) -> Outline:
        return from_stored((await self.record(name)).descriptor)

    async def interface(self, name: str) -> rnncell.Model:
        """A model that answers every query. It may lack its weights."""
        return await self._interface(await self.record(name))

    async def show(self, name: str) -> CellInfo:
        return self._described(await self._inventory(name))

    async def show_all(self) -> list[CellInfo]:
        inventories = await self._store.list_inventories()
        return await asyncio.to_thread(lambda: list(map(self._described, inventories)))

    @again_if_removed
    async def current(self, name: str, expected: str | None = None) -> ServedModel:
        """The version that serves now, which must be `expected` if that is given."""
        record = await self.record(name)
        if record.version is None:
            raise Problem("no_weights", f"{name!r} has no weights yet: upload them first")
        _check_current(record, expected)
        return await self.model(name, record.version)

    @again_if_removed
    async def stored(
        self, name: str, version: str | None, expected: str | None = None
    ) -> ServedModel:
        """The version that a caller names, or else the current one. That must be `expected`."""
        if version is None:
            return await self.current(name, expected)
        inventory = await self._inventory(name)
        _check_current(inventory.record, expected)
        _check_stored(inventory, version)
        entry = history.entry_of(inventory.history, version)
        if entry is None or inventory.role_of(version) != "spare":
            return await self.model(name, version)
        return await self._loader.load_spare(name, entry)

    async def model(self, name: str, version: str) -> ServedModel:
        """Any version that the store still holds. Its callers need `again_if_removed`."""
        if served := self._loaded.get(name, version):
            return served
        served = await self._loader.load(name, version)
        self.names.add(name)
        return served

    async def refresh(self) -> None:
        """Load what other workers stored, before it is asked for, and drop what they removed."""
        await self._loader.unload_idle()
        revision = await self._store.revision()
        if revision == self._refreshed:
            return
        self._refreshed = revision
        try:
            earlier = self.names.copy()  # one that comes during the listing stays
            records = await self._store.list_cells()
            self.names -= earlier
            self.names.update(record.name for record in records)
            for name in {name for name, _ in self._retired(records)}:
                await self.unload_unused(name)
                await asyncio.sleep(0)  # a thousand cells must not hold up the steps
            for record in records:
                await self._preload(record)
                await asyncio.sleep(0)
            self._uncompiled = [record for record in records if record.version is None]
        except BaseException:
            self._refreshed = None
            raise

    async def compile_ahead(self) -> None:
        """Compile for the cells that have no weights yet, so that their uploads need not wait."""
        while self._uncompiled:
            record = self._uncompiled.pop()
            with suppress(rnncell.Error):  # the upload of its weights will report it
                await self._loaded.compile_for(from_stored(record.descriptor))
            await asyncio.sleep(0)

    async def unload_unused(self, name: str) -> None:
        await self._loader.unload_unused(name)

    async def close(self) -> None:
        await self._loader.close()

    async def _inventory(self, name: str) -> Inventory:
        inventory = await self._store.read_inventory(name)
        if inventory is None:
            raise cell_not_found(name)
        self.names.add(name)
        return inventory

    async def _interface(self, record: CellRecord) -> rnncell.Model:
        weightless = from_stored(record.descriptor).weightless
        return weightless or (await self.current(record.name)).model

    async def _preload(self, record: CellRecord) -> None:
        if record.version is None:
            return
        key = record.name, record.version
        if self._loaded.get(*key) or key in self._reported:
            return
        try:
            await self.current(record.name)
        except Problem as problem:
            if problem.code == "store_unavailable":
                raise
            if problem.code in ("cell_damaged", "unsupported"):
                self._reported.add(key)
                log.error("%s", problem)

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
        older = self._retired([record, *listing.cells])
        in_use = await self._store.are_in_use(list(older)) if older else []
        retired = [served.outline for served in compress(older.values(), in_use)]
        check_room(record, listing.cells, retired, self._settings)
        return listing

    def _retired(self, cells: list[CellRecord]) -> dict[VersionKey, ServedModel]:
        """The loaded versions that are no cell's current one."""
        return self._loaded.other_than({(cell.name, cell.version) for cell in cells})

    async def _installed(
        self,
        earlier: Inventory,
        record: CellRecord,
        served: ServedModel | None,
        key: str | None = None,
    ) -> CellInfo:
        """Serve what was just stored, and describe it."""
        name = record.name
        self.names.add(name)
        if served:
            self._loaded.add(name, served)
        await self.unload_unused(name)
        inventory = await self._store.read_inventory(name) or Inventory.absent(name)
        info = self._described(inventory._replace(record=record))  # another may have followed
        if warning := report_release(earlier, record, key):
            info["warnings"] = [*info["warnings"], warning]
        return info

    def _described(self, inventory: Inventory) -> CellInfo:
        # A loaded graph knows how it runs here. The record tells how it ran where it was stored.
        record = inventory.record
        served = self._loaded.get(record.name, record.version) if record.version else None
        return describe(inventory, served.outline if served else from_stored(record.descriptor))
