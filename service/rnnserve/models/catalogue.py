"""Models by name. The store says which version is current; this process keeps them loaded."""

import asyncio
import logging
from contextlib import suppress

import rnncell
from rnnserve.models.kinds import Outline, from_stored
from rnnserve.models.loaded import LoadedModels
from rnnserve.models.served import ServedModel
from rnnserve.models.versions import history
from rnnserve.models.versions.descriptions import describe
from rnnserve.models.versions.loader import VersionLoader, again_if_removed
from rnnserve.stores.base import Store
from rnnserve.stores.cells import CellRecord, Inventory, VersionKey
from rnnserve.wire.problems import Problem
from rnnserve.wire.replies import CellInfo

log = logging.getLogger(__name__)


def cell_not_found(name: str) -> Problem:
    return Problem("cell_not_found", f"there is no cell named {name!r}")


def _check_current(record: CellRecord, expected: str | None) -> None:
    if expected not in (None, record.version):
        raise Problem(
            "version_conflict",
            f"the current version of {record.name!r} is {record.version}, not {expected!r}",
            {"version": record.version},
        )


def check_stored(inventory: Inventory, version: str) -> None:
    record = inventory.record
    if version not in inventory.versions:
        detail = f"{record.name!r} has no stored version {version!r}"
        raise Problem("version_conflict", detail, {"version": record.version})


class Catalogue:
    def __init__(self, store: Store, loaded: LoadedModels, loader: VersionLoader) -> None:
        self._store = store
        self._loaded = loaded
        self._loader = loader
        self._reported: set[VersionKey] = set()  # as unusable, in the log
        self._refreshed: int | None = None  # the store's revision that the models reflect
        self._uncompiled: list[CellRecord] = []  # cells that are waiting for their weights
        self.names: set[str] = set()  # the cells that this worker has lately seen

    async def record(self, name: str) -> CellRecord:
        record = await self._store.read_cell(name)
        if record is None:
            raise cell_not_found(name)
        self.names.add(name)
        return record

    async def inventory(self, name: str) -> Inventory:
        inventory = await self._store.read_inventory(name)
        if inventory is None:
            raise cell_not_found(name)
        self.names.add(name)
        return inventory

    async def outline(self, name: str) -> Outline:
        return from_stored((await self.record(name)).descriptor)

    async def interface(self, name: str) -> rnncell.Model:
        """A model that answers every query. It may lack its weights."""
        return await self.interface_of(await self.record(name))

    async def interface_of(self, record: CellRecord) -> rnncell.Model:
        weightless = from_stored(record.descriptor).weightless
        return weightless or (await self.current(record.name)).model

    async def show(self, name: str) -> CellInfo:
        return self.described(await self.inventory(name))

    async def show_all(self) -> list[CellInfo]:
        inventories = await self._store.list_inventories()
        return await asyncio.to_thread(lambda: list(map(self.described, inventories)))

    def described(self, inventory: Inventory) -> CellInfo:
        # A loaded graph knows how it runs here. The record tells how it ran where it was stored.
        record = inventory.record
        served = self._loaded.get(record.name, record.version) if record.version else None
        return describe(inventory, served.outline if served else from_stored(record.descriptor))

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
        inventory = await self.inventory(name)
        _check_current(inventory.record, expected)
        check_stored(inventory, version)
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
            for name in {name for name, _ in self._loaded.retired(records)}:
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
