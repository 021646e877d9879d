"""Cells by name. The store says which version is current; this process keeps them loaded."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from functools import lru_cache, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import rnncell
from rnnserve.models.capacity import check_room, check_servable
from rnnserve.models.compiler import Compiler
from rnnserve.models.served import Model
from rnnserve.stores.base import CellRecord, Store
from rnnserve.support.problems import Problem
from rnnserve.support.settings import Settings
from rnnserve.wire.replies import CellInfo

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

Key = tuple[str, str]  # a cell's name and one of its versions

_UNBUILT = "?"  # in place of a version, to ask for room before the weights take any


@lru_cache(maxsize=1024)
def _outline(descriptor: str) -> rnncell.Cell:
    return rnncell.Cell(rnncell.Descriptor.model_validate_json(descriptor))


def _described(record: CellRecord, versions: list[str]) -> CellInfo:
    cell = _outline(record.descriptor)
    return {
        "name": record.name,
        "descriptor": cell.descriptor.model_dump(mode="json"),
        "warnings": cell.warnings,
        "version": record.version,
        "versions": versions,
    }


class _Listing(NamedTuple):
    revision: int  # read before the cells were
    cells: list[CellRecord]


def cell_not_found(name: str) -> Problem:
    return Problem("cell_not_found", f"there is no cell named {name!r}")


class _VersionMissing(Problem):
    """The store has swept it, or has lost it."""


def again_if_swept(
    use: Callable[Arguments, Coroutine[Any, Any, Result]],
) -> Callable[Arguments, Coroutine[Any, Any, Result]]:
    """For what learns of a version from the store and then loads it, as a sweep may come between.

    A version that the store still names, and still lacks, is damage.
    """

    @wraps(use)
    async def repeated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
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
    def __init__(self, store: Store, compiler: Compiler, settings: Settings) -> None:
        self._store, self._compiler, self._settings = store, compiler, settings
        self._models: dict[Key, Model] = {}
        self._latest: dict[str, Model] = {}  # of each cell, the one loaded last
        self._loading: dict[Key, asyncio.Task[Model]] = {}
        self._reported: set[Key] = set()
        self._refreshed: int | None = None  # the store's revision that the models reflect
        self._storing = asyncio.Lock()  # from a check for room until that room is taken
        self.names: set[str] = set()  # the cells that this worker has lately seen

    async def create(self, name: str, descriptor: rnncell.Descriptor) -> CellInfo:
        check_servable(descriptor, self._settings)
        record = CellRecord(name, descriptor.model_dump_json())
        _outline(record.descriptor)  # refuses what only a cell can tell is wrong
        async with self._storing:
            await self._check_room(record)
            if not await self._store.create_cell(record):
                raise Problem("cell_exists", f"a cell named {name!r} exists already")
        return await self._installed(record, None)

    async def put(self, name: str, data: bytes) -> tuple[CellInfo, bool]:
        """Create or replace a cell from a saved one, and say whether it is new."""
        descriptor, arrays = await asyncio.to_thread(rnncell.parse_saved, data)
        check_servable(descriptor, self._settings)
        _outline(text := descriptor.model_dump_json())
        listing = await self._check_room(CellRecord(name, text, _UNBUILT if arrays else None))
        model = await self._build(name, descriptor, arrays) if arrays else None
        try:
            earlier = await self._store.read_cell(name)
            is_new, file_versions = earlier is None, earlier.file_versions if earlier else ()
        except Problem as problem:
            if problem.code != "cell_damaged":
                raise
            is_new, file_versions = False, ()
        record = CellRecord(name, text, model.version if model else None, file_versions)
        async with self._storing:
            await self._check_room(record, listing)
            await self._store.replace_cell(record, data if model else None)
        return await self._installed(record, model), is_new

    async def set_weights(self, name: str, arrays: Mapping[str, object]) -> CellInfo:
        earlier = await self.record(name)
        listing = await self._check_room(earlier._replace(version=_UNBUILT))
        model = await self._build(name, _outline(earlier.descriptor).descriptor, arrays)
        data = await asyncio.to_thread(model.cell.to_bytes)
        record = earlier._replace(version=model.version)
        async with self._storing:
            await self._check_room(record, listing)
            is_stored = await self._store.replace_cell(record, data, same_descriptor=True)
        if not is_stored:
            raise Problem("version_conflict", f"{name!r} was replaced or deleted during the upload")
        return await self._installed(record, model)

    async def delete(self, name: str) -> None:
        if not await self._store.delete_cell(name):
            raise cell_not_found(name)
        await self.unload_unused(name)

    async def record(self, name: str) -> CellRecord:
        if (record := await self._store.read_cell(name)) is None:
            raise cell_not_found(name)
        self.names.add(name)
        return record

    async def outline(self, name: str) -> rnncell.Cell:
        """The cell without its weights, which answers every query."""
        return _outline((await self.record(name)).descriptor)

    async def show(self, name: str) -> CellInfo:
        return await self._describe(await self.record(name))

    async def show_all(self) -> list[CellInfo]:
        cells, versions = await self._store.list_cells(), await self._store.list_all_versions()
        return await asyncio.to_thread(
            lambda: [_described(cell, versions.get(cell.name, [])) for cell in cells]
        )

    @again_if_swept
    async def current(self, name: str, expected: str | None = None) -> Model:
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

    async def model(self, name: str, version: str) -> Model:
        """Any version that the store still holds. Its callers need `again_if_swept`."""
        key = name, version
        if model := self._models.get(key):
            return model
        if key not in self._loading:
            self._loading[key] = asyncio.create_task(self._load(name, version))
            self._loading[key].add_done_callback(lambda _: self._loading.pop(key))
        return await asyncio.shield(self._loading[key])

    def loaded(self, name: str, version: str) -> Model | None:
        return self._models.get((name, version))

    def likely_model(self, name: str) -> Model | None:
        """For estimates, before it is known which version will run. None, if none is loaded."""
        return self._latest.get(name)

    async def refresh(self) -> None:
        """Load what other workers stored, before it is asked for, and drop what they removed."""
        if (revision := await self._store.revision()) == self._refreshed:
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
        except BaseException:
            self._refreshed = None
            raise

    async def _preload(self, record: CellRecord) -> None:
        if record.version is None:
            with suppress(rnncell.Error):  # the upload of its weights will report it
                await self._compiler.prepare(_outline(record.descriptor).descriptor)
        elif not ((key := (record.name, record.version)) in self._models or key in self._reported):
            try:
                await self.current(record.name)
            except Problem as problem:
                if problem.code == "store_unavailable":
                    raise
                if problem.code in ("cell_damaged", "unsupported"):
                    self._reported.add(key)
                    log.error("%s", problem)

    async def close(self) -> None:
        for task in (tasks := list(self._loading.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _check_room(self, record: CellRecord, listing: _Listing | None = None) -> _Listing:
        """The listing of a request's first check serves its second, if nothing came between."""
        revision = await self._store.revision()
        if listing is None or listing.revision != revision:
            listing = _Listing(revision, await self._store.list_cells())
        retired = [self._models[key].weight_bytes for key in self._retired(listing.cells)]
        check_room(record, listing.cells, retired, self._settings)
        return listing

    def _retired(self, cells: list[CellRecord]) -> set[Key]:
        """The loaded versions that are no cell's current one."""
        return self._models.keys() - {(cell.name, cell.version) for cell in cells}

    async def _build(
        self, name: str, descriptor: rnncell.Descriptor, arrays: Mapping[str, object]
    ) -> Model:
        def build() -> Model:
            if (earlier := self._latest.get(name)) and earlier.descriptor == descriptor:
                cell = earlier.cell  # whose plans serve every version
            else:
                cell = rnncell.Cell(descriptor, device=self._settings.device)
            return Model(cell.with_weights(arrays), self._settings)

        if not self._compiler.is_prepared(descriptor):
            await asyncio.to_thread(rnncell.Weights, descriptor, arrays)  # refuse before the wait
            await self._compiler.prepare(descriptor)
        return await asyncio.to_thread(build)

    async def _load(self, name: str, version: str) -> Model:
        if (data := await self._store.read_version(name, version)) is None:
            detail = f"{name!r} cannot be loaded: its weights are missing"
            raise _VersionMissing("cell_damaged", detail, {"version": version})
        try:
            descriptor, arrays = await asyncio.to_thread(rnncell.parse_saved, data)
            model = await self._build(name, descriptor, arrays or {})
        except rnncell.Error as error:
            code = "unsupported" if isinstance(error, rnncell.UnsupportedError) else "cell_damaged"
            raise Problem(code, f"{name!r} cannot be loaded: {error}") from None
        self.names.add(name)
        self._models[name, version] = self._latest[name] = model
        self._refreshed = None  # it may have been swept while it was loaded
        return model

    async def _installed(self, record: CellRecord, model: Model | None) -> CellInfo:
        self.names.add(record.name)
        if model:
            self._models[record.name, model.version] = self._latest[record.name] = model
        await self.unload_unused(record.name)
        return await self._describe(record)

    async def unload_unused(self, name: str) -> None:
        loaded = [version for each, version in self._models if each == name]
        for version in set(loaded).difference(await self._store.list_versions(name)):
            if self._models.pop((name, version), None) is self._latest.get(name):
                self._latest.pop(name, None)
                if kept := [model for (each, _), model in self._models.items() if each == name]:
                    self._latest[name] = kept[-1]

    async def _describe(self, record: CellRecord) -> CellInfo:
        return _described(record, await self._store.list_versions(record.name))
