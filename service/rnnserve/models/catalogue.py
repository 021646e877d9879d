"""Models by name. The store says which version is current; this process keeps them loaded."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import rnncell
from rnnserve.models.capacity import check_room, check_servable
from rnnserve.models.kinds import Outline, from_stored, outline_of
from rnnserve.models.kinds.files import FileReader
from rnnserve.models.loaded import LoadedModels, VersionKey
from rnnserve.models.served import ServedModel, as_cell
from rnnserve.stores.base import Store
from rnnserve.stores.cells import CellRecord
from rnnserve.support.settings import Settings
from rnnserve.wire.problems import Problem
from rnnserve.wire.replies import CellInfo

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Outcome = TypeVar("Outcome")

_UNBUILT = "?"  # in place of a version, to ask for room before the weights take any


class _Listing(NamedTuple):
    revision: int  # read before the cells were
    cells: list[CellRecord]


def cell_not_found(name: str) -> Problem:
    return Problem("cell_not_found", f"there is no cell named {name!r}")


class _VersionMissing(Problem):
    """The store has removed it as unused, or has lost it."""


def again_if_removed(
    use: Callable[Arguments, Coroutine[Any, Any, Outcome]],
) -> Callable[Arguments, Coroutine[Any, Any, Outcome]]:
    """For what learns of a version from the store and then loads it. It may be removed between.

    A version that the store still names, and still lacks, is damage.
    """

    @wraps(use)
    async def repeated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Outcome:
        missed = None
        while True:
            try:
                return await use(*args, **kwargs)
            except _VersionMissing as missing:
                if missing.facts["version"] == missed:
                    raise
                missed = missing.facts["version"]

    return repeated


class Catalogue:
    def __init__(self, store: Store, loaded: LoadedModels, settings: Settings) -> None:
        self._store = store
        self._loaded = loaded
        self._settings = settings
        self._files = FileReader(settings)
        self._loading: dict[VersionKey, asyncio.Task[ServedModel]] = {}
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
        return await self._installed(record, None)

    async def put(
        self,
        name: str,
        data: bytes,
        descriptor: Mapping[str, Any] | None = None,
        graph: bool = False,
    ) -> tuple[CellInfo, bool]:
        """Create or replace a model from a saved one or an ONNX file. Says whether it is new."""
        async with self._loaded.room_to_build(len(data)) as memory:
            outline, data, contents = await self._files.upload(data, descriptor, graph)
            check_servable(outline, self._settings)
            record = CellRecord(name, outline.stored, _UNBUILT if contents else None)
            listing = await self._check_room(record)
            served = None
            if contents:
                await memory.add(max(0, outline.held_bytes - memory.size))
                served = await self._loaded.build(name, outline, contents)
            is_new, file_versions = await self._predecessor(name)
            version = served.version if served else None
            record = record._replace(version=version, file_versions=file_versions)
            async with self._storing:
                await self._check_room(record, listing)
                await self._store.replace_cell(record, data if served else None)
            return await self._installed(record, served), is_new

    async def set_weights(self, name: str, arrays: Mapping[str, object]) -> CellInfo:
        earlier = await self.record(name)
        outline = outline_of(as_cell(await self._interface(earlier), "weights to set"))
        listing = await self._check_room(earlier._replace(version=_UNBUILT))
        async with self._loaded.room_to_build(outline.weight_bytes):
            served = await self._loaded.build(name, outline, arrays)
            data = await asyncio.to_thread(served.model.to_bytes)
            record = earlier._replace(version=served.version)
            async with self._storing:
                await self._check_room(record, listing)
                is_stored = await self._store.replace_cell(record, data, same_descriptor=True)
            if not is_stored:
                detail = f"{name!r} was replaced or deleted during the upload"
                raise Problem("version_conflict", detail)
            return await self._installed(record, served)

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
        return await self._describe(await self.record(name))

    async def show_all(self) -> list[CellInfo]:
        cells = await self._store.list_cells()
        versions = await self._store.list_all_versions()
        return await asyncio.to_thread(
            lambda: [self._described(cell, versions.get(cell.name, [])) for cell in cells]
        )

    @again_if_removed
    async def current(self, name: str, expected: str | None = None) -> ServedModel:
        """The version that serves now, which must be `expected` if that is given."""
        record = await self.record(name)
        if record.version is None:
            raise Problem("no_weights", f"{name!r} has no weights yet: upload them first")
        if expected not in (None, record.version):
            raise Problem(
                "version_conflict",
                f"the current version of {name!r} is {record.version}, not {expected!r}",
                {"version": record.version},
            )
        return await self.model(name, record.version)

    async def model(self, name: str, version: str) -> ServedModel:
        """Any version that the store still holds. Its callers need `again_if_removed`."""
        if served := self._loaded.get(name, version):
            return served
        key = name, version
        if key not in self._loading:
            self._loading[key] = asyncio.create_task(self._load(name, version))
            self._loading[key].add_done_callback(lambda _: self._loading.pop(key))
        return await asyncio.shield(self._loading[key])

    async def refresh(self) -> None:
        """Load what other workers stored, before it is asked for, and drop what they removed."""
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
        loaded = self._loaded.versions(name)
        for version in set(loaded).difference(await self._store.list_versions(name)):
            self._loaded.remove(name, version)

    async def close(self) -> None:
        tasks = list(self._loading.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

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

    async def _predecessor(self, name: str) -> tuple[bool, tuple[str, ...]]:
        """Whether the name is free, and the versions that came from its operator's files."""
        try:
            earlier = await self._store.read_cell(name)
        except Problem as problem:
            if problem.code != "cell_damaged":
                raise
            return False, ()
        return (True, ()) if earlier is None else (False, earlier.file_versions)

    async def _check_room(self, record: CellRecord, listing: _Listing | None = None) -> _Listing:
        """The listing of a request's first check serves its second, if nothing came between."""
        revision = await self._store.revision()
        if listing is None or listing.revision != revision:
            listing = _Listing(revision, await self._store.list_cells())
        retired = [served.outline for served in self._retired(listing.cells).values()]
        check_room(record, listing.cells, retired, self._settings)
        return listing

    def _retired(self, cells: list[CellRecord]) -> dict[VersionKey, ServedModel]:
        """The loaded versions that are no cell's current one."""
        return self._loaded.other_than({(cell.name, cell.version) for cell in cells})

    async def _load(self, name: str, version: str) -> ServedModel:
        data = await self._store.read_version(name, version)
        if data is None:
            detail = f"{name!r} cannot be loaded: its weights are missing"
            raise _VersionMissing("cell_damaged", detail, {"version": version})
        record = await self._store.read_cell(name)
        known = from_stored(record.descriptor) if record and record.version == version else None
        try:
            async with self._loaded.room_to_build(len(data), is_stored=True):
                outline, _, contents = await self._files.stored(data, known)
                served = await self._loaded.build(name, outline, contents or {})
        except rnncell.Error as error:
            code = "unsupported" if isinstance(error, rnncell.UnsupportedError) else "cell_damaged"
            raise Problem(code, f"{name!r} cannot be loaded: {error}") from None
        self.names.add(name)
        self._loaded.add(name, served)
        self._refreshed = None  # it may have been removed while it was loaded
        return served

    async def _installed(self, record: CellRecord, served: ServedModel | None) -> CellInfo:
        self.names.add(record.name)
        if served:
            self._loaded.add(record.name, served)
        await self.unload_unused(record.name)
        return await self._describe(record)

    async def _describe(self, record: CellRecord) -> CellInfo:
        return self._described(record, await self._store.list_versions(record.name))

    def _described(self, record: CellRecord, versions: list[str]) -> CellInfo:
        # A loaded graph knows how it runs here. The record tells how it ran where it was stored.
        served = self._loaded.get(record.name, record.version) if record.version else None
        outline = served.outline if served else from_stored(record.descriptor)
        return outline.described(record.name, record.version, versions)
